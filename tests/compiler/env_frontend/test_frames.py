"""pandas tables that are read at run time, against pandas itself."""

import numpy as np
import pytest

from tests.compiler.env_frontend.expressions import Table
from tests.compiler.env_frontend.twins import Base, agree

pd = pytest.importorskip("pandas")


def prices(rows=6):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"open": rng.random(rows), "close": rng.random(rows), "volume": rng.integers(9, size=rows)})


FRAMES = Table(
    """
    df["close"].iloc[k], df.close.iloc[k], df["volume"].values[k], df.volume.to_numpy()[k], df["open"].iat[k], len(df)
    df["close"][k * 2]
    df.loc[k * 2, "volume"], df.at[k * 2, "open"], df.close.loc[k * 2], df.loc[k * 2]["volume"]
    df.iloc[k * 2]["volume"], df.iloc[k].close, df.iloc[k, 2], df.iat[k, 0], df.iloc[k].iloc[-1], df.values[k, 1]
    df.iloc[k].values, df.iloc[k, :2].to_numpy(np.float32), df.iloc[k][["close", "open"]].values, df.iloc[k].tolist()
    df.loc[n, ["open", "volume"]].values, np.array(df.iloc[k]), np.append(df.iloc[k], r), df.iloc[k].astype(int).values
    df.iloc[k:l].values, df[n : n + 2].values, df.iloc[:k, 1:].to_numpy(), df.close[k:].values, len(df.iloc[k:])
    df.loc[k:l, "close"].values, df.loc[:k].values, df.iloc[k:]["volume"].values, df.iloc[n:].close.iloc[-1]
    df.iloc[n:].iloc[k]["open"], df.iloc[n:][["open"]].shape, df.iloc[n].shape, list(df.close.iloc[k:])
    ?~(a := df.close.iloc[k:l]).mean(), a.sum(), a.max(), a.min(), np.mean(a), np.asarray(a, np.float32)
    ~df.volume.iloc[n:].std(), df.iloc[k].sum()
    a = df.iloc[k].to_numpy(float).copy(); a[0] = r; a, df.iloc[k], df.iloc[k:l], df.close.iloc[:k]
    !gaps.close.iloc[:n].mean()
    !np.mean(gaps.close.iloc[:n])
    !np.sum(df.iloc[n:])
    !df.close.iloc[n:] * 2
    !df.close.iloc[n:][n]
    !np.cumsum(df.iloc[k])
    !np.repeat(df.iloc[k], 2, axis=0)
    !type(df.iloc[k]).__name__
    !df.iloc[r]
    !df.iloc[k] == 1
    !"open" in df.iloc[k]
    !bool(df.iloc[k])
    mixed_types.iloc[k]["volume"], mixed_types.iloc[k].side == "buy"
    mixed_types.loc[n, "side"], mixed_types.date.iloc[k]
    mixed_types.iloc[k][["open", "volume"]].values.astype(np.float32), np.array(mixed_types.iloc[k][["open"]], float)
    !mixed_types.iloc[k].values + 1
    later.loc[k + 12, "open"], later.close[k + 12], later.loc[k + 12 : l + 12].values, later.close[:k].values
    sparse.loc[k, "open"], sparse.loc[k:l, "close"].values
    days.loc[k, :].close.values, days.loc[k]["open"].tolist()
    """,
    df=prices(),
    gaps=prices().shift(),
    mixed_types=prices(40).assign(side=["buy", "sell"] * 20, date=[f"day {k}" for k in range(40)]),
    later=prices().set_axis(range(10, 16)),
    sparse=prices().set_axis([-3, -1, 0, 2, 3, 7]),
    days=prices().set_axis([0, 0, 1, 1, 2, 2]),
)


@pytest.mark.parametrize("line", FRAMES.lines)
def test_a_table_is_read_as_pandas_reads_it(line):
    FRAMES.check(line)


class Trader(Base):
    def __init__(self):
        self.table = prices(20).assign(side="buy")

    def act(self, action):
        self.row = self.table.iloc[self.age + action]
        window = self.table[["open", "close"]].iloc[self.age : self.age + 3].values
        return self.row["close"] * self.table.loc[self.age, "volume"], window.flatten()


def test_an_env_may_have_its_own_table_and_keep_a_row():
    env = agree(Trader).batch.plain.envs[0]
    assert any(env.row.equals(row) for _, row in env.table.iterrows())
