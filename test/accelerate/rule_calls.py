"""Calls of every function that has a rule, as source text.

`x` and `y` are images of one dtype, with 3 or 4 axes and in any layout. `m` is a mask of their
shape, `b` bytes, and `f` floats. `c` is an ordinary tensor with a value for each channel.
"""

import re
from typing import NamedTuple

import torch

FLOATS = (torch.float32, torch.float64)
SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
INTEGERS = (torch.uint8, *SIGNED)
NUMBERS = (*FLOATS, *INTEGERS)
ALL = (*NUMBERS, torch.bool)


class Call(NamedTuple):
    text: str  # statements, of which the last is an expression
    deferred: tuple  # the dtypes in which it must not run in eager, unless eager raises
    is_exact: bool
    layouts: tuple | None  # the layouts in which it must not, or None for all


def calls(deferred, table, is_exact=True, layouts=None):
    """A line for each call. `<a|b>` stands for a call with `a` and one with `b`."""

    def variants(text):
        if not (choice := re.search(r"<([^<>]*\|[^<>]*)>", text)):
            return [text]
        before, after = text[: choice.start()], text[choice.end() :]
        return [own for x in choice[1].split("|") for own in variants(before + x + after)]

    lines = [line.strip() for line in table.strip().splitlines()]
    return [Call(text, deferred, is_exact, layouts) for line in lines for text in variants(line)]


COLOUR = ("contiguous", "channels_last", "cropped", "cropped_channels_last", "transposed")
WRITABLE = ("contiguous", "channels_last", "transposed", "batch", "grey", "grey_channels_last")
IMAGES = (*COLOUR, "strided", "batch", "grey", "grey_channels_last", "expanded")

ELEMENTWISE = [
    *calls(
        ALL,
        """
        x <+|*|/> <m|True>
        x <+|-|*|/> <y|c|b|f|2|2.5|np.float32(0.1)|np.int64(3)|T(2)|T(0.3, dtype=f64)>
        <2|0.5|c> <+|-|*> x
        x.<add|sub>(<y|3>, alpha=<1|2>)
        torch.<add|sub|mul|div|true_divide|minimum|maximum>(x, other=y)
        x.<eq|ne|lt|le|gt|ge>(<y|1|0.5|c|True>)
        x <==|!=> 2
        x >= 2
        torch.<neg|abs|sign|floor|ceil|round|trunc|reciprocal|square|relu|isnan>(x)
        x.<isinf|isfinite>()
        <255|255.0|True> / x
        <-|~>x
        abs(x)
        x.nan_to_num(<|1.5|nan=2, posinf=9.0, neginf=4.0>)
        x.<clamp|clip>(<0, 1|0.0, 1.0|2|None, 2.5|min=y|c, y|3, 1|max=1.0|max=True>)
        x.<clamp_min|clamp_max>(<0|1|1.0|2.5|y>)
        x.masked_fill(<m|m[..., :1]>, <0|7|True>)
        torch.where(m, <x, y|x, 2|0.5, x|1.0, 0.0|True, False|c, x|x, f>)
        x.logical_<and|or|xor>(<y|m>)
        x.logical_not()
        x.bitwise_<and|or|xor>(<y|5|-32|300|True|m>)
        x <&|^> y
        x | y
        x.bitwise_not()
        x <%|//> <1|2|2.0|7|2.5|True>
        x.fmod(<2|7|2.5>)
        x.div(<2|2.0|7|2.5>, rounding_mode=<"floor"|"trunc"|None>)
        x.lerp(y, <0.3|0.8|1|y|T(0.3)>)
        x.addcmul(y, <y|c><|, value=2>)
        x ** <2.0|1.0|0.0|3.0|-1.0|-2.0>
        f.clamp(max=1), x.clamp(max=1.0) - 2
        f ** 2, x ** 2.0 - 2
        f % 6, x % 6.0 - 7
        b.long().clamp(max=True), x.clamp(max=1) - 2
        x[..., 0, 0].flatten()[0] <+|*> <b|T(2.5)|2>
        """,
    ),
    *calls(
        FLOATS,
        """
        x <%|//> <y|-2|0>
        x.fmod(y)
        x.div(y, rounding_mode=<"floor"|"trunc">)
        x ** <2|0|1|3|-1|True>
        x.add(y, alpha=<0.3|-1|1.0>)
        x.masked_fill(m, <2.5|-1|300|T(2.5, dtype=x.dtype)>)
        x * <-0.0|-1|300|2**40>
        x.clamp(<-1, 255|max=255>)
        x % 360
        """,
    ),
    *calls(
        ALL,
        """
        x.<sqrt|rsqrt|log|log1p|sigmoid|tanh>()
        x.clamp(max=9).exp()
        x ** <0.5|-0.5|2.2>
        x ** y.abs().float().clamp(max=3)
        torch.pow(<f.abs()|1.5>, x.clamp(0, 2) / 2)
        """,
        is_exact=False,
    ),
    *calls(
        ALL,
        """
        x.<add_|sub_|mul_|div_>(<y|2|0.5|c|b|f.double()|x>)
        x <+=|-=|*=|/=|//=|%=> 2; x
        x <&=|^=> y; x
        x |= y; x
        x.<neg_|abs_|floor_|round_|relu_|logical_not_|bitwise_not_|nan_to_num_|square_>()
        x.<clamp_|clip_>(<0, 1|2.5|y>)
        x.<eq_|lt_|logical_and_>(y)
        x.masked_fill_(m, 3)
        x.lerp_(y, 0.25)
        x.addcmul_(y, y)
        x.div_(3, rounding_mode="floor")
        x.pow_(2.0)
        c.add_(x[..., :1, :1].clone())
        """,
        layouts=WRITABLE,
    ),
    *calls(
        (),
        """
        x <+|*|==|%|//> <300|-1|2**31|2**63|2**70|1e39|inf|nan|1j|None|"a"|np.True_|np.ones(1)>
        x <%|//> <0|False|y * 0|y.abs() + 1>
        x.clamp(<|None, None|0, 255|-1, 300|nan|0, inf|T(0), 2>)
        x ** <-1|-2|2|False>
        <2|2.5> </|//|%|**> x.clamp(1, 3)
        x.add(<y|2>, alpha=<0.5|True|300|-1|T(2)>)
        x.addcmul(y, y, value=<0.5|300>)
        x.masked_fill(<m|b|m[..., 1:]>, <300|-1|2.5|-inf|T(300)|T(1e300, dtype=f64)|T([1])>)
        x.masked_fill_(<x|m[None]>, 1)
        x[..., :1].masked_fill(m, 1)
        torch.where(<m|b, x, y|m, x, 300|m, x, -1|m, x, 2**70>)
        x + y[..., 1:]
        x[..., :1].add_(y)
        x.add_(x.flip(-1))
        x[..., 1:].add_(x[..., :-1])
        x.add_(x[..., :1, :, :])
        torch.add(x, y, out=<y|f|torch.empty(0)|x[..., 1:]>)
        torch.<neg|floor>(input=x)
        torch.add(x, 2, y)
        x.div(2, rounding_mode="up")
        x.round(decimals=<0|1|-1>)
        x + f.<half|bfloat16>()
        x * torch.ones(1, requires_grad=True)
        x + torch.ones(<0|1, device="meta">).sum()
        """,
    ),
]

VIEWS = [
    *calls(
        ALL,
        """
        x.<detach()|data>
        x.permute(<*range(x.ndim)|list(range(x.ndim))[::-1]|*range(-1, x.ndim - 1)>)
        torch.permute(x, dims=(*range(1, x.ndim), 0))
        x.transpose(<0, 1|-1, -2|1, 1|dim0=-1, dim1=0|np.int64(0), -1>)
        torch.<movedim|moveaxis>(x, <-3, -1|0, 0|-1, 0>)
        x.unsqueeze(<0|1|-1|-2|dim=2>)
        x[None, ..., None].squeeze(<|0|-1|2|(0, -1)|dim=0|()>)
        x.<transpose_(0, -1)|unsqueeze_(1)|squeeze_()|squeeze_(0)>
        v = x[..., 1:, :] if x.shape[-2] > 1 else x[...]; x.unsqueeze_(0), v.transpose_(0, 1)
        x.view(<x.shape|*x.shape, 1|1, *x.shape[:-1], -1>)
        x.reshape(<-1|x.shape[0], -1|(-1, x.shape[-1])|x.shape[::-1]|1, -1, 1|x.shape>)
        torch.reshape(x, shape=[-1, 2])
        x.flatten(<|1|-2|0, 1|1, 1|start_dim=0, end_dim=-2>)
        x.unflatten(<-1, (1, -1)|-2, (-1, 2)|-1, (4, -1, 1)>)
        x.expand(<x.shape|2, *x.shape|1, 1, *[-1] * x.ndim>)
        x[..., :1].expand(*x.shape[:-1], 7)
        x.flatten()[0].<expand(2, 1, 3)|view(1, 1)|reshape(())|unsqueeze(0)|squeeze()>
        x.<view|reshape|expand>_as(y)
        c.expand_as(x)
        x[None].as_strided((1, *x.shape), (7, *x.stride()))
        x.select(<0, 0|-1, -1|dim=-2, index=0>)
        x.narrow(<-1, 0, 1|0, -1, 1|-2, 0, x.shape[-2]>)
        x.unbind(<|-3|dim=0>)
        x.split(<1|50, -1|[x.shape[-1]], dim=-1>)
        torch.split(x, 2, dim=-3)
        x.chunk(<2|3, -1|chunks=7, dim=-2>)
        x[<0|-1|None|...|:|()|np.int64(0)|T(0)|0, None, ..., -1|..., None>]
        x[..., <::2|::3, ::2|-1:|:1000|-1000:, 0|0, :, :|np.int64(0) : T(9)>]
        """,
    ),
    *calls(
        ALL,
        """
        x.tensor_split(<[3, 9], -1|(-5,), dim=-2>)
        x.split([1, 2], -3)
        x.unbind(-1)
        x.unfold(<-1, 16, 16|-2, 7, 7|-3, 3, 3|dimension=-1, size=1, step=1>)
        x.unfold(-2, 20, 20).unfold(-2, 14, 14).contiguous()
        x[..., 1:, 3:-4:5, 7:9]
        """,
        layouts=COLOUR,
    ),
    *calls(
        (),
        """
        x.permute(<0, 1|0, 0, 1, 2|0, 1, 2, 4>)
        x.<transpose(0, 4)|unsqueeze(5)|squeeze(4)|squeeze((0, 0))|movedim((0, 1), (1, 0))>
        x.<view|reshape>(<-1|7, -1|-1, -1|0, -1|-2, 2|()|torch.int8|True, -1>)
        x.flatten(<2, 1|5>)
        x.unflatten(<0, ()|0, (7, -1)|5, (1, -1)|0, (True, -1)|0, 3>)
        x.expand(<-1, *x.shape|3|*x.shape[:-1], 7|0, *x.shape>)
        x.as_strided(<(5, 5), (1, 2)|x.shape, x.stride(), 0>)
        x.select(<0, 9|4, 0>)
        x.narrow(-1, <0, 0|0, 999|999, 1|0, -1|T(0), 1>)
        x.split(<0|-1|[1, 7]|[0, x.shape[0]]|[]|np.int64(1)|T(1)|True|1.0|1, True|[True] * len(x)>)
        x.chunk(<0|-1>)
        x.unfold(-1, <0, 0|3, 2|999, 999|-1, -1>)
        x.tensor_split(<2|[5, 3], -1|[0]|T([1])|[]|[999]>)
        x[<9|-9|0, 0, 0, 0, 0|..., ...|::-1|::0|5:2|1.0|1.0:|True|False|"a"|::2**62|2**70>]
        x[<T(1, dtype=u8)|T(0, dtype=u8)|T(True)|T(0.0)|np.array(0)|np.True_|np.uint8(0)|range(1)>]
        x[..., b.flatten()[0].long() % 2]
        x[..., : b.flatten()[0] % 2 + 1]
        """,
    ),
]

WRITES = [
    *calls(
        ALL,
        """
        x.copy_(<y|f.abs()|b|m|c|T(2)|3|x>)
        x.fill_(<3|2.5|True|np.float32(1)>)
        x.zero_()
        x[<...|:|0|None|..., 0, :, :|..., -1:, :, :>] = <3|2.5|True|T(3)>; x
        x[..., 0, :, :] = y[..., -1, :, :]; x
        x[..., 0, :, :] <+=|*=> y[..., 0, :, :]; x
        x[m] = <3|0.0|True>; x
        v = x[..., 0, :, :]; x.zero_(); v
        v = x.clone(); x.zero_(); v
        x.transpose(-1, -2).mul_(y.transpose(-1, -2)), x
        """,
        layouts=WRITABLE,
    ),
    *calls(
        (),
        """
        x.<copy_|fill_>(<300|-1|inf|nan|1e39|2**70|1j|T([1, 2])|y[None]|T(1j)>)
        x[0] = <300|-1|nan|np.float32(2)|np.float64(2)|np.int64(2)|np.uint8(2)|[1]|None|y[:1]>; x
        x[m] = <300|np.float32(2)|np.int32(2)|T(2)|y[m]>; x
        x[<m[0]|[0]|T([0])|True|T(1, dtype=u8)|..., 1:5|..., ::2|9>] = 1; x
        x[x] = 0; x
        x[..., 1:] = x[..., :-1]; x
        x[...] = x; x
        x[..., :2, :, :] = x[..., 1:, :, :]; x
        x.expand(2, *x.shape).<fill_(1)|add_(1)|copy_(y)|zero_()>, x
        x.expand(2, *x.shape)[0].fill_(1), x
        v = b.long() % 1; v[v.flatten()[0]] = 5; v
        v = b.long() % 1; v[v.view(-1)[0] :] = 5; v
        del x[0]; x
        """,
    ),
]

COPIES = [
    *calls(
        ALL,
        """
        x.<float|double|half|bfloat16|bool|clone|contiguous|cpu>()
        x.<byte|short|int|long>()
        x.to(<f32|u8|f|"cpu"|"cpu", f64|x.dtype, copy=True|dtype=torch.int32, non_blocking=True>)
        x.<to|clone|contiguous>(memory_format=torch.<channels_last|contiguous_format>)
        x.<type(f32)|type("torch.DoubleTensor")|type_as(f)|requires_grad_(False)>
        torch.<clone(x)|as_tensor(x)|as_tensor(x, dtype=f32)>
        x.flip(<-1|0|-1, -2|[-3]|dims=(1, 0)|()>)
        torch.flip(x, <[-1]|dims=(-2, -3)>)
        x.repeat(<[1] * x.ndim|2, *[1] * x.ndim>)
        x[..., :1, :, :].repeat(*[1] * (x.ndim - 3), 3, 1, 1)
        torch.<cat|stack>(<[x]|(x, y)|[x, f, m]|[x, x]|[x, y] * 3><|, -1|, dim=-3>)
        torch.<concat|concatenate>([x, y], 1)
        torch.cat([x[..., :1], y, x], -1)
        torch.stack([x.flatten()[0], T(2)])
        torch.stack([x.half(), y.half()])
        F.pad(x, <(1, 2)|[0, 0]|(3, 0, 0, 20)|(0, 0, 0, 0, 1, 1)><|, value=3|, "constant", 2.5>)
        F.pad(x, <(1, 2, 0, 3)|(20, 0, 2, 2)|(0, 0, 0, 0)>, <"reflect"|mode="replicate">)
        F.pad(x, (1, 1, 1, 1, 0, 0), "replicate")
        """,
    ),
    *calls(ALL, "x.roll(<1, -3|-1, -3|7, -1|[-203], [-2]|shifts=111, dims=-1>)", layouts=COLOUR),
    *calls(
        (),
        """
        x.to(<torch.complex64|torch.uint16|"meta"|"nowhere">).shape
        x.<type()|requires_grad_()|half().float()|half().flip(-1)>
        torch.as_tensor([x.flatten()[0], x.flatten()[1]])
        x.flip(<0, 0|4>)
        x.roll(<1|1, 0|0, -1|(1, 2), (-1, -2)|1, 5|(1, 2), 0|x.shape[-1], -1>)
        x.repeat(<2, 2, 2, 2|1|0, 1, 1, 1|-1, 1, 1, 1>)
        torch.<cat|stack>(<[x, y[..., 1:]]|[x, y[0]]|[x, torch.empty(0)]|[x, y], 5|[x, y], axis=1>)
        torch.cat([x, y], out=torch.empty(0, dtype=x.dtype))
        torch.cat([x.flatten()[0]] * 2)
        F.pad(x, <(1,)|()|(-1, 2)|(1,) * 10|(1.0, 1)|(True, 1)|(T(1), 1)|3>)
        F.pad(x, (1, 1), value=<300|-1|inf|nan|True|"a"|T(1)|np.float32(2)|2**70>)
        F.pad(x, <(1, 1)|(1, 1, 1, 1)|(999, 0, 0, 0)>, <"reflect"|"circular"|"up"|"replicate", 1>)
        """,
    ),
]

FACTORIES = [
    *calls(
        ALL,
        """
        torch.<zeros|ones>(<3, 100, 120|(1, 200, 200)|[40000]><|, dtype=x.dtype>)
        torch.empty(1, 3, 100, 120, memory_format=torch.channels_last, device="cpu").fill_(2)
        torch.full((200, 200), <2|2.5|True|np.float32(2)|fill_value=7><|, dtype=x.dtype>)
        torch.<zeros|ones>_like(x<|, dtype=f32|, memory_format=torch.contiguous_format>)
        torch.empty_like(x).copy_(y)
        torch.zeros_like(x.flatten()[0])
        torch.<full_like(x, 3)|rand_like(x)|randn_like(x, dtype=f32)|randint_like(x, 2)>
        x.<new_zeros(2, 3)|new_ones((2,))|new_full((2,), 3)|new_tensor([1, 2])|new_empty(2).shape>
        """,
    ),
    *calls(
        (),
        """
        torch.zeros(200, 200, <requires_grad=True|out=f|dtype=torch.half|dtype=torch.cfloat>)
        torch.zeros(<200, 200, 0|-200, -200|np.int64(200), 200>)
        torch.full((200, 200), <300|-1|inf|2**63|2**70|1j|T(2)|x.flatten()[0]>, dtype=x.dtype)
        torch.zeros_like(x, <requires_grad=True|dtype=torch.half|layout=torch.strided>)
        torch.full_like(x, <300|x.flatten()[0]>)
        x.<new_tensor(y)|new_tensor([y.flatten()[0]])|new_full((2,), y.flatten()[0])|new_zeros(-1)>
        """,
    ),
]

LOOKUPS = [
    *calls(
        ALL,
        """
        x[<[0]|[0, 0]|T([0, 0])|T([[0], [0]])|..., [0, 0]|0, ..., T([0], dtype=torch.int32)>]
        x[..., <[0, 0], :, :|None, [0], :>]
        x.flatten()[<b.long()|b.int()|b.long() % 6>]
        torch.arange(256).to(x.dtype)[b.long()]
        T([[0, 1, 2], [2, 1, 0]])[:, b.long() % 3]
        x.flatten()[T([4, 1, 0])[b.long() % 3]]
        x.gather(<-1, b.long() % 1|dim=-3, index=b.long() % x.shape[-3]>)
        torch.gather(x.reshape(1, -1), 1, b.reshape(1, -1).long())
        """,
        layouts=IMAGES,
    ),
    *calls(
        ALL,
        """
        x[..., <[2, 1, 0]|T([2, 0])>, :, :]
        x[..., T([5, 3, 90])<|, :>]
        """,
        layouts=COLOUR,
    ),
    *calls(
        INTEGERS,
        "torch.zeros(256, dtype=x.dtype).scatter_add_(0, b.flatten().long(), x.flatten())",
    ),
    *calls(
        (),
        """
        x[<[9]|[-1]|[]|[True]|[0.0]|[[0]]|[None]|m|b|f|[0], [0]|T([9])|b.long()|np.array([0])>]
        x[:, <[None]|[[0], [0, 0]]|["a"]|[2**70]|[T(0)]|[np.int64(0)]|(0, 0)|[0, True]>]
        torch.arange(<255|100>)[b.long()]
        torch.arange(256)[<b.long() - 1|b.long().add_(1)|b.to(torch.int8).long()|b.long() % -3>]
        v = b.long(); v[..., 0, :, :] = 999; torch.arange(256)[v]
        x.gather(<-1, b.long()|-1, b|5, b.long()|0, b[0].long() % 1|-1, b[..., :1, :].long() % 1>)
        torch.zeros(<256|9>, dtype=x.dtype).scatter_add_(0, b.flatten().long(), m.flatten().to(x))
        torch.zeros(256).scatter_add_(0, b.flatten().long(), b.flatten())
        v = b.flatten().long(); v.scatter_add_(0, <v, v|v, v.clone()|v.clone(), v>)
        """,
    ),
]

REDUCTIONS = [
    *calls(
        ALL,
        """
        x.<amax|amin>(<|-1|0, True|(-1, -2)|dim=[-3], keepdim=True>)
        torch.<max|min>(x)
        x.aminmax(<|dim=-1|dim=-3, keepdim=True|keepdim=True>)
        """,
    ),
    *calls(
        NUMBERS,
        """
        torch.<max|min>(x, <-1|0, True|dim=-3|dim=-3, keepdim=True>)
        x.round().max(-3).<values|indices>
        """,
    ),
    *calls(
        ALL,
        """
        x.<sum|mean>(<-1|0, True|dim=[-3], keepdim=True>)
        x.abs().<sum|mean>(<|(-1, -2)|None, True|(-3, -2, -1), keepdim=True>)
        """,
        is_exact=False,
    ),
    *calls(
        (),
        """
        x.<amax|aminmax>(dim=<()|5|(0, 0)>)
        x.max(<5|y|T(0)|other=y|dim=0, out=(f, b)>)
        b.sum(<()|0, dtype=f64|axis=0|0, keepdims=True>)
        x.flatten()[0].<sum()|max()|amax(0)|aminmax()>
        """,
    ),
]

PRODUCTS = [
    *calls(
        (torch.float32,),
        """
        torch.<mm|matmul|mul>(torch.rand(5, 1), torch.rand(1, 7))
        x.reshape(-1, 1) @ torch.rand(1, 3)
        torch.einsum("...ijk, ...xijk -> ...xjk", x, torch.stack([y, x, y * 2], -4))
        v = torch.stack([x, y] * 3); torch.einsum("i...,xi...->x...", v, torch.stack([v, v + 1]))
        v = torch.cat([x, y], -3); torch.einsum("...ijk,...ijk->...jk", v, v.flip(-1))
        v = torch.stack([x, y], -1); torch.einsum("...i,...i->...", v, v)
        torch.einsum("i...,i...->...", x[None], y[None])
        torch.einsum("...ijk,...ijk->" + <"...kj"|"j...k">, x, y)
        """,
    ),
    *calls(
        (),
        """
        x.reshape(-1, 4) @ torch.rand(<4, 2|4, 4|4, 9|4|3, 2|2, 4, 2>)
        x.reshape(2, -1, 2).<bmm|matmul>(torch.rand(<2, 2, 2|2, 3|1, 2, 2>))
        x.movedim(-3, -1) @ torch.rand(3, 3)<|.T>
        torch.einsum("...ijk,xi->...xjk", x, torch.rand(<3, 3|3, 1|3>))
        torch.einsum("...ijk,...ijk->" + <"...ijk"|"jk"|"...k"|"...jjk"|"...jkz"|"..."|"j,k">, x, y)
        torch.einsum(<"...ijk,...ijk"|"...ijj,...ijj"|"ijk"|"ijk,ijk-">, x, y)
        torch.einsum("...ijk,...ijk->...jk", <[x, y]|x|x, y[..., :1]|x, y[None]|x, y.double()>)
        v = x.flatten()[:3]; torch.einsum("i,i->", v, v)
        torch.rand(3, 3) @ x.flatten(-2)
        """,
        is_exact=False,
    ),
]

FILTERS = [
    *calls(
        ALL,
        """
        resize(x, <(50, 70)|150|[64, 200]|x.shape[-2:]>, mode=<"nearest"|"nearest-exact"|"area">)
        resize(x, <(50, 70)|(130, 151)>, mode=<"bilinear"|"bicubic">, antialias=<False|True>)
        resize(x, (np.int64(40), 41), mode=<"bilinear"|"bicubic">, align_corners=<True|False>)
        resize(x, scale_factor=<2|0.37|(1.5, 0.7)|1.001>, mode=<"nearest"|"bilinear"|"area">)
        resize(x, scale_factor=0.37, mode="bilinear", recompute_scale_factor=<True|False>)
        F.adaptive_avg_pool2d(x, <7|(30, 200)>)
        F.grid_sample(nchw(x), grid(x), <"bilinear"|"nearest"|"bicubic">, align_corners=False)
        F.grid_sample(nchw(x), grid(x), padding_mode=<"border"|"reflection">, align_corners=True)
        """,
        is_exact=False,
        layouts=IMAGES,
    ),
    *calls(
        FLOATS,
        """
        F.<avg|max>_pool2d(x, <2|3, 1, 1|(2, 3), (3, 2)|3, 2, ceil_mode=True|kernel_size=1>)
        F.avg_pool2d(x, 3, 2, 1, True, False)
        F.max_pool2d(x, 3, dilation=2)
        """,
        is_exact=False,
        layouts=IMAGES,
    ),
    *calls(
        (torch.float32,),
        """
        blur(x, <3, 3|1, 7|9, 9|1, 1><|, padding=1|, padding=(0, 4)>)
        """,
        is_exact=False,
        layouts=IMAGES,
    ),
    *calls(
        (),
        """
        resize(x<|, 9, 2.0|, (9,)|, (9, 9, 9)|, 0|, -9|, 9.0|, (1, 9)|, T(9)|, (T(9), 9)|, True>)
        resize(x, scale_factor=<0|-1|nan|inf|(2,)|True|"a"|T(2.0)|0.001>)
        resize(x, scale_factor=np.float32(0.7), recompute_scale_factor=<True|False>)
        resize(x, 9, mode=<"linear"|"up"|"lanczos"|None><|, antialias=True>)
        resize(x, 9, <align_corners=True|antialias=True|recompute_scale_factor=True>)
        resize(x, 9, mode="bilinear", <align_corners=1|antialias=1|antialias=None|antialias=2>)
        F.interpolate(x, 9)
        F.adaptive_avg_pool2d(x, <1|(None, 9)|0|(9,)|T(9)|np.int64(9)|9.0>)
        F.<avg|max>_pool2d(x, <0|999|2, 0|2, 2, 2|2, 2, -1|(2,)|2, []|2, ceil_mode=1|T(2)|True>)
        F.avg_pool2d(x, 2, divisor_override=3)
        F.max_pool2d(x, 2, <return_indices=True|dilation=0|ceil_mode=None>)
        F.grid_sample(nchw(x), <grid(x)|grid(x), "up"|grid(x)[0]|grid(x).half()>)
        F.grid_sample(nchw(x), grid(x)<|[..., :1]|[0]|.repeat(2, 1, 1, 1)>, align_corners=<1|True>)
        blur(x, <999, 3|3, 3, stride=2|3, 3, padding="same"|3, 3, padding=-1|3, 3, dilation=2>)
        blur(x, 3, 3, bias=c.flatten())
        F.conv2d(x, torch.rand(<3, 3, 3, 3|3, 1, 3|3, 1, 3, 3, 3|3, 1, 3, 3>)<|, groups=3>)
        """,
        is_exact=False,
    ),
]

FAMILIES = {
    "elementwise": ELEMENTWISE,
    "views": VIEWS,
    "writes": WRITES,
    "copies": COPIES,
    "factories": FACTORIES,
    "lookups": LOOKUPS,
    "reductions": REDUCTIONS,
    "products": PRODUCTS,
    "filters": FILTERS,
}
