"""PyTorch's elementwise operations as C++ expressions. a, b, c, d and e are an operation's arguments, in order."""

import re

FORMULAS = {
    "add": "a + c * b",
    "sub": "a - c * b",
    "rsub": "b - c * a",
    "mul": "a * b",
    "div": "a / b",
    "neg": "-a",
    "reciprocal": "1 / a",
    "addcmul": "a + d * b * c",
    "lerp": "magnitude(c) < T(0.5) ? a + c * (b - a) : b - (1 - c) * (b - a)",
    "remainder": "a - b * __builtin_floor(a / b)",
    "round": "__builtin_rint(a)",
    "abs": "magnitude(a)",
    "sign": "a > 0 ? 1 : a < 0 ? -1 : 0",
    "sgn": "a > 0 ? 1 : a < 0 ? -1 : 0",
    "copysign": "with_sign(a, b)",
    "maximum": "maximum(a, b)",
    "minimum": "minimum(a, b)",
    "where": "a != 0 ? b : c",
    "masked_fill": "b != 0 ? c : a",
    "eq": "a == b",
    "ne": "a != b",
    "lt": "a < b",
    "le": "a <= b",
    "gt": "a > b",
    "ge": "a >= b",
    "isnan": "a != a",
    "logical_not": "a == 0",
    "logical_and": "(a != 0) & (b != 0)",
    "logical_or": "(a != 0) | (b != 0)",
    "sqrt": "root(a)",
    "rsqrt": "1 / root(a)",
    "exp": "exponential(a)",
    "expm1": "exponential_minus_1(a)",
    "log": "logarithm(a)",
    "log1p": "logarithm_of_1_plus(a)",
    "erf": "__builtin_erf(a)",
    "sigmoid": "sigmoid(a)",
    "sigmoid_backward": "a * (1 - b) * b",
    "tanh": "hyperbolic_tangent(a)",
    "tanh_backward": "a * (1 - b * b)",
    "silu": "a * sigmoid(a)",
    "silu_backward": "a * silu_slope(b)",
    "relu": "maximum(a, T(0))",
    "threshold_backward": "b <= c ? 0 : a",
    "softplus": "chosen(a * b > c, a, logarithm_of_1_plus(exponential(a * b)) / b)",
    "softplus_backward": "b * c > d ? a : a * sigmoid(b * c)",
    "elu": "a > 0 ? a * c : exponential_minus_1(a * d) * b * c",
}

# These are not operations of PyTorch's with just these arguments. lowering.py builds such operations from them.
PIECES = {
    "identity": "a",
    "clamp": "minimum(maximum(a, b), c)",
    "nan_to_num": "a != a ? b : a == INFINITE ? c : a == -INFINITE ? d : a",
    "power": "__builtin_pow(a, b)",
    "squared_difference": "(a - b) * (a - b)",
    "scaled_difference": "2 * a * (b - c)",
    "elu_slope": "b > 0 ? a : a * exponential(b)",
    "elu_slope_from_result": "b > 0 ? a : a * (b + 1)",
    "exp_of_difference": "exponential(a - b)",
    "log_share": "a - b - c",
    "log_plus": "logarithm(a) + b",
    "zero_if_infinite": "magnitude(a) == INFINITE ? 0 : a",
    "softmax_slope": "b * (a - c)",
    "log_softmax_slope": "a - exponential(b) * c",
    "logit_cross_entropy": "(1 - b) * a + maximum(-a, T(0)) + logarithm_of_1_plus(exponential(-magnitude(a)))",
}

INPUTS = {
    name: 1 + "abcde".index(max(re.findall(r"\b[a-e]\b", formula))) for name, formula in (FORMULAS | PIECES).items()
}


def source() -> str:
    """Define a kernel ``<name>_float`` and ``<name>_double`` for each formula."""
    return "".join(
        f"FORMULA({name}_{number}, {number}, {INPUTS[name]}, ({formula}))\n"
        for name, formula in (FORMULAS | PIECES).items()
        for number in ("float", "double")
    )
