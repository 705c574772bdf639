"""The ops whose gradients are compared with eager's, each with PyTorch's own samples."""

import re

import torch
from samples import FLOATS, OPS, OTHER_OPS, Op
from torch.testing._internal.common_methods_invocations import op_db

LAYERS = re.compile(
    r"conv(_transpose)?\dd|linear|embedding|scaled_dot_product_attention|normalize"
    r"|(batch|group|instance|layer|rms|local_response)_norm|softmin|cosine_similarity"
    r"|relu6?|(leaky_|p)relu|[cs]?elu|gelu|glu|silu|mish|threshold|logsigmoid|softplus|softsign"
    r"|hard(tanh|swish|sigmoid|shrink)|(soft|tanh)shrink|channel_shuffle|pairwise_distance"
    r"|(mse|l1|smooth_l1|huber|nll|soft_margin|multilabel_soft_margin|margin_ranking)_loss"
    r"|(poisson_nll|cosine_embedding|hinge_embedding|triplet_margin)_loss"
    r"|cross_entropy|binary_cross_entropy(_with_logits)?|kl_div"
)
FUNCTIONS = re.compile(
    r"sigmoid|tanh|logit|(log_)?softmax|logsumexp|sum|mean|am(ax|in)|(max|min)\.reduction_.*"
    r"|var|std|var_mean|linalg\.vector_norm|cumsum|abs|clamp|maximum|minimum|pow|sqrt|rsqrt|erf"
    r"|atan2|lerp|where|masked_fill|div\.no_rounding_mode|matmul|addmm|sort"
    r"|gather|index_select|index_add|scatter|scatter_add|take_along_dim|__getitem__|select|narrow"
    r"|diagonal|unfold|cat|stack|split|unbind|expand|repeat|flip|roll|tril"
)


class Differentiable(Op):
    """Samples for training, which keep away from where an op has no derivative."""

    def samples(self, dtype):
        draws = self.info.sample_inputs("cpu", dtype, requires_grad=True)
        return list(filter(None, map(self.adapt, draws)))


class Windowed(Op):
    """All samples of the forward op's tests."""

    def samples(self, dtype):
        samples = super().samples(dtype)
        for sample in samples:
            sample.input.requires_grad_()
        return samples


def with_ties(sample):
    """Each window is likely to hold its maximum twice."""
    with torch.no_grad():
        sample.input.copy_(sample.input.sign())
    return sample


def wants_both(sample):
    sample.args[0].requires_grad_()
    return sample


def keeping_statistics(function):
    """In training mode, a norm would update its running statistics, which a program never does."""

    def norm(x, *args, **kwargs):
        if not kwargs.get("training", kwargs.get("use_input_stats", function.__name__[0] == "i")):
            return function(x, *args, **kwargs)
        named = {name: value for name, value in kwargs.items() if not name.startswith("running")}
        return function(x, None, None, *args[2:], **named)

    return norm


def without(*options):
    def adapt(sample):
        for option in options:
            sample.kwargs.pop(option, None)
        return sample

    return adapt


WINDOWED = OPS | {name: op for name, op in OTHER_OPS.items() if "pool" in name}
GRADIENTS = {name: Windowed(*op) for name, op in WINDOWED.items()}
GRADIENTS |= {
    f"{name}.ties": Windowed(op.function, op.info, lambda x, op=op: with_ties(op.adapt(x)))
    for name, op in WINDOWED.items()
    if "max_pool" in name
}
for info in op_db:
    layer = info.full_name.removeprefix("nn.functional.")
    if (FUNCTIONS if layer == info.full_name else LAYERS).fullmatch(layer):
        GRADIENTS["Tensor.unfold" if layer == "unfold" else layer] = Differentiable(info.op, info)
for name, changes in {
    **{name: {"adapt": wants_both} for name in GRADIENTS if name.startswith("grid_sample")},
    **{
        name: {"function": keeping_statistics(getattr(torch.nn.functional, name))}
        for name in ("batch_norm", "instance_norm")
    },
    # These are refused, with or without gradients.
    "narrow": {"adapt": lambda x: None if torch.is_tensor(x.args[1]) else x},
    "gather": {"adapt": lambda x: x if x.args[1].is_signed() else None},
    # These draw random numbers, write to the weight, or give a sparse gradient.
    "scaled_dot_product_attention": {
        "function": torch.nn.functional.scaled_dot_product_attention,
        "adapt": without("dropout_p"),
    },
    "embedding": {
        "adapt": without("max_norm", "sparse"),
    },
}.items():
    GRADIENTS[name] = GRADIENTS[name]._replace(**changes)


def dtypes_of(name):
    op = GRADIENTS[name]
    taken = op.info.supported_backward_dtypes("cpu")
    return [dtype for dtype in FLOATS if isinstance(op, Windowed) or dtype in taken]
