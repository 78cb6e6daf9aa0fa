"""What the doctor knows about PyTorch's operations, by name. An in-place form goes by its plain name."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Questions about a tensor and settings, through which no value flows.
UNTRACED = names("""
    shape size dim ndim ndimension numel nelement len dtype device layout type_name stride element_size is_leaf
    requires_grad grad_fn is_sparse is_cuda is_cpu is_meta is_nested is_mps is_floating_point is_complex
    is_contiguous data_ptr untyped_storage storage storage_offset version base bool int index hash names
    retains_grad retain_grad register_hook reduce_ex setstate all any isnan isinf isfinite equal allclose
    record_function_enter_new record_function_exit share_memory
""")
EXPORTS = names("item tolist numpy array float_of format repr")
CONSTANTS = names("""
    zeros ones full empty zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty
    new empty_strided arange eye
""")
RANDOM = names("rand randn rand_like randn_like randint randint_like randperm")
CONVERSIONS = names("tensor as_tensor asarray new_tensor")
# Only the first argument gives these their values; the second lends a shape or a type.
FIRST_ONLY = names("to type_as view_as expand_as reshape_as")

# These may share their input's memory.
VIEWS = FIRST_ONLY | names("""
    data detach Variable view reshape flatten unflatten squeeze unsqueeze expand getitem select narrow T mT t
    transpose permute contiguous unbind split chunk cpu cuda float double half type diagonal broadcast_tensors
""")
COPIES = VIEWS | CONVERSIONS | names("clone repeat repeat_interleave tile adopted")
JOINS = names("cat concat concatenate stack hstack vstack setitem copy")
PICKS = names("gather take_along_dim getitem")
SUMS = names("sum mean nansum nanmean")
PRODUCTS = names("mul multiply dot matmul")
DIFFERENCES = names("sub subtract rsub")
# The result never falls when an input rises.
RISING = names("exp clamp clip clamp_min clamp_max min max minimum maximum where masked_fill masked_select")
CLAMPS = names("clamp clip")
RECURRENT = names("RNN LSTM GRU RNNCell LSTMCell GRUCell")
LAYERS = RECURRENT | names("""
    linear bilinear addmm baddbmm matmul mm bmm mv einsum embedding conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d multi_head_attention_forward attention
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
""")
DISTANCES = names("mse_loss l1_loss smooth_l1_loss huber_loss")
# Each is minus the log-probability of its target.
CROSS_ENTROPIES = names("cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits")
SOFTMAXES = names("softmax log_softmax")
DRAWS = names("sample multinomial bernoulli")
CHOICES = DRAWS | names("argmax argmin max topk")
DISTRIBUTIONS = names("Categorical Bernoulli Normal MultivariateNormal Beta Gamma Laplace Dirichlet")

SPELLINGS = {"__float__": "float_of", "__rdiv__": "reciprocal", "__rpow__": "exp", "grad": "gradients"}


def identify(function: Callable[..., Any]) -> tuple[str, bool]:
    """The plain name of a function that PyTorch passes to a mode, and whether it writes its first argument."""
    name = getattr(function, "__name__", "call")
    if name in ("__get__", "__set__"):
        attribute = getattr(getattr(function, "__self__", None), "__name__", "attribute").strip("_")
        if name == "__get__" or attribute in UNTRACED:
            return attribute, False
        return ("copy", True) if attribute == "data" else (f"set_{attribute}", False)
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return SPELLINGS.get(name, name.strip("_")), in_place


def is_binary(tensor: Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
