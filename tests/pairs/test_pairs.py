"""Every two features work together, or are refused by name. Rows with workers run among Ray's scenarios."""

import pytest

import upswing as up
from tests.pairs import features

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")
PLAIN = {name: values[0] for name, values in features.FEATURES.items()} | {"objective": "awr", "team": "shared"}


@pytest.mark.slow
@pytest.mark.parametrize("row", [r for r in features.covering_rows() if r["source"] != "workers"], ids=features.label)
def test_they_work_together(row, tmp_path):
    features.try_out(row, tmp_path)


@pytest.mark.parametrize(("pair", "message"), features.REFUSED, ids=[features.label(p) for p, _ in features.REFUSED])
def test_the_others_are_refused_by_name(pair, message):
    alone = pair.get("source") == "data" and "turns" not in pair
    with pytest.raises(up.UpswingError, match=message):
        features.make(PLAIN | ({"team": "alone"} if alone else {}) | pair)
