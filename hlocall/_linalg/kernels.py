"""Expands each device's and each JAX version's spelling of a linear algebra kernel to one op for its routine."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hlocall._errors import UnsupportedError
from hlocall._ir import Builder, Op, Value
from hlocall._linalg.matrices import ROUTINE
from hlocall._ops import RULES, expansion
from hlocall._shapes.inference import add_inferred, constant_value, sizes

# Spellings, with choices in braces | routine | operands | results | attributes.
#
# An operand `*` is an array, `_` is a size that the shapes tell too, and any other is a flag, named as in `_FLAGS`.
# A result has the name that its routine gives it. `0` is always zero, and `_` is workspace, as are all further ones.
# Flags that only ask for a result are not read: a result is computed if the module uses it.
_SPELLINGS = """
@lapack_{s,d,c,z}potrf_ffi          | potrf | *                 | factor info               | uplo
@lapack_{s,d,c,z}potrf              | potrf | lower _ _ *       | factor info               |
@{cu,hip}solver_potrf_ffi           | potrf | *                 | factor info               | lower
enzymexla.lapack.potrf              | potrf | *                 | factor info               | uplo
@{cu,oneapi}_cholesky_update_ffi    | cholesky_update | * *     | r w                       |
@{cu,hip}solver_syrk_ffi            | syrk  | * * * *           | c                         | transpose

@lapack_{s,d,c,z}getrf_ffi          | getrf | *                 | lu pivots info            |
@lapack_{s,d,c,z}getrf              | getrf | _ _ _ *           | lu pivots info            |
@{cu,hip}{solver_getrf_ffi,solver_getrf,blas_getrf_batched} | getrf | * | lu pivots info    | backend_config
@LuDecomposition                    | getrf | *                 | lu swaps order            |
enzymexla.{linalg.lu,lapack.getrf}  | getrf | *                 | lu pivots permutation info |
@{cu,hip}_lu_pivots_to_permutation  | pivots_to_permutation | * | order | batch_size permutation_size pivot_size

@lapack_{s,d,c,z}trsm_ffi           | trsm  | * * *             | x                         | diag side trans_x uplo
@blas_{s,d,c,z}trsm                 | scaled_trsm | left_side lower trans_x unit_diagonal _ _ _ * * * | x |
@lapack_{s,d,c,z}gtsv_ffi           | gtsv  | * * * *           | _ _ _ x info              |
@{cu,hip}sparse_gtsv2_{ffi,f32,f64} | gtsv  | * * * *           | x                         | backend_config
@tridiagonal_solve_perturbed_ffi    | perturbed | * * * *       | x                         |
@{cu,hip}_tridiagonal_solve_perturbed | perturbed | * * * *     | x                         |

@lapack_{s,d,c,z}geqrf_ffi          | geqrf | *                 | packed tau 0              |
@lapack_{s,d,c,z}geqrf              | geqrf | _ _ _ _ *         | packed tau 0              |
@{cu,hip}solver_geqrf{_ffi,}        | geqrf | *                 | packed tau 0              | backend_config
@{cublas_geqrf_batched,hipblas_geqrf_batched,Qr} | geqrf | *    | packed tau                | backend_config
enzymexla.lapack.geqrf              | geqrf | *                 | packed tau 0              |
enzymexla.linalg.qr                 | geqrf | *                 | q r 0                     | algorithm
@lapack_{s,d,c,z}geqp3_ffi          | geqp3 | * *               | packed pivots tau         |
@{cu,hip}hybrid_geqp3               | geqp3 | * *               | packed pivots tau         | magma
@lapack_{sor,dor,cun,zun}gqr_ffi    | orgqr | * *               | q 0                       |
@lapack_{sor,dor,cun,zun}gqr        | orgqr | _ _ _ _ _ * *     | q 0                       |
@{cu,hip}solver_orgqr{_ffi,}        | orgqr | * *               | q 0                       | backend_config
{@ProductOfElementaryHouseholderReflectors,enzymexla.lapack.orgqr} | orgqr | * * | q        |
@lapack_{sor,dor,cun,zun}mqr_ffi    | ormqr | * * *             | c                         | left transpose
@{cu,hip}solver_ormqr_ffi           | ormqr | * * *             | c                         | left transpose

@lapack_{ssy,dsy,che,zhe}evd_ffi    | syevd | *                 | v w info                  | mode uplo
@lapack_{ssy,dsy,che,zhe}evd        | syevd | lower _ _ *       | v w info                  |
@{cu,hip}solver_syevd_ffi           | syevd | *                 | v w info                  | algorithm lower
@{cu,hip}solver_syev{d,j}           | syevd | * _               | v w info                  | backend_config
@Eigh                               | syevd | *                 | v w                       | backend_config

@lapack_{s,d,c,z}ges{d,v}d_ffi      | gesvd | *                 | _ s u vt info             | mode
@lapack_{s,d,c,z}gesdd              | gesvd | _ _ _ _ _ _ *     | _ s u vt info             |
@{cu,hip}solver_ges{d,v}d_ffi       | gesvd | *                 | _ s u vt info | compute_uv full_matrices transposed
@{cu,hip}solver_gesvd               | gesvd | *                 | _ s u vt info             | backend_config
@{cu,hip}solver_gesvd{j,j_ffi,p_ffi} | gesvd | *                | _ s u v info | backend_config compute_uv full_matrices
enzymexla.{linalg.svd,lapack.gesdd,lapack.gesvd,lapack.gesvj} | gesvd | * | u s vt info     | algorithm compute_uv full

@lapack_{s,d}geev_ffi               | geev  | *                 | wr wi vl vr info          | compute_left compute_right
@lapack_{c,z}geev_ffi               | geev  | *                 | w vl vr info              | compute_left compute_right
@lapack_{s,d}geev                   | geev  | _ _ _ _ *         | _ _ _ wr wi vl vr info    |
@lapack_{c,z}geev                   | geev  | _ _ _ _ *         | _ _ w vl vr info          |
@{cu,hip}hybrid_eig_real            | geev  | *                 | wr wi vl vr info          | left magma right
@{cu,hip}hybrid_eig_comp            | geev  | *                 | w vl vr info              | left magma right
@cusolver_geev_ffi                  | geev  | *                 | _ w vl_packed vr_packed info | left right
@lapack_{s,d}gees_ffi               | gees  | *                 | t z wr wi 0 info          | mode sort
@lapack_{c,z}gees_ffi               | gees  | *                 | t z w 0 info              | mode sort
@lapack_{s,d}gees                   | gees  | _ _ _ sort *      | t wr wi z 0 info          |
@lapack_{c,z}gees                   | gees  | _ _ _ sort *      | t _ w z 0 info            |
@lapack_{s,d,c,z}gehrd_ffi          | gehrd | *                 | packed tau 0              | high low
@lapack_{s,d,c,z}gehrd              | gehrd | _ low high _ _ _ * | packed tau 0             |
@lapack_{ssy,dsy,che,zhe}trd_ffi    | sytrd | *                 | packed d e tau 0          | uplo
@lapack_{ssy,dsy,che,zhe}trd        | sytrd | _ lower _ _ _ *   | packed d e tau 0          |
@{cu,hip}solver_sytrd{_ffi,}        | sytrd | *                 | packed d e tau 0          | backend_config lower
"""


def _letters(**meanings: Any) -> dict[Any, Any]:
    """LAPACK's letters, which a custom call holds as their codes."""
    return meanings | {ord(letter): meaning for letter, meaning in meanings.items()}


_LAYOUTS = "operand_layouts:integer_list_list result_layouts:integer_list_list"
_BOOLEAN = {0: False, 1: True}
_TRANSPOSES = "NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"
# A flag as a kernel spells it: the attribute that it stands for, and what each of its values means.
_FLAGS: dict[str, tuple[str, Mapping[Any, Any]]] = {
    "diag": ("unit_diagonal", _letters(U=True, N=False)),
    "fill_mode": ("lower", {0: True, 1: False, 121: False, 122: True}),  # cuBLAS's, then hipBLAS's.
    "left_side": ("left_side", _BOOLEAN),
    "lower": ("lower", _BOOLEAN | {"0": False, "1": True}),
    "side": ("left_side", _letters(L=True, R=False)),
    "sort": ("sort", _letters(N=False)),
    "trans_x": ("transpose_a", dict(enumerate(_TRANSPOSES)) | _letters(**dict(zip("NTC", _TRANSPOSES, strict=True)))),
    "unit_diagonal": ("unit_diagonal", _BOOLEAN),
    "uplo": ("lower", _letters(L=True, U=False)),
}


def _refuse(op: Op, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{op.origin} is not supported: {reason}. Give it a JAX function through `lowerings=`.")


def _settings(op: Op, routine: str, flags: dict[str, Any]) -> dict[str, Any]:
    if (config := flags.get("backend_config")) and routine in ("syevd", "sytrd"):
        # XLA's config is a list of numbers. jaxlib's was a C struct, whose second 4-byte field is the triangle.
        flags |= {"lower": config.partition(",")[0]} if op.name == "@Eigh" else {"fill_mode": ord(config[4:5] or "?")}
    for flag in flags.keys() & _FLAGS.keys():
        name, meanings = _FLAGS[flag]
        if flags[flag] not in list(meanings):
            raise _refuse(op, f"its {flag} is {flags[flag]!r}")
        flags[name] = meanings[flags[flag]]
    return flags


def _kernel(routine: str, inputs: list[str], outputs: list[str], builder: Builder, op: Op, *operands: Value) -> Any:
    if len(operands) > len(inputs):
        raise _refuse(op, f"it has {len(operands)} operands, where the kernel takes {len(inputs)}")
    roles = list(zip(inputs, operands, strict=False))  # The last is optional in some.
    arrays = tuple(x for role, x in roles if role == "*")
    flags = {role: sizes(builder, op, x) for role, x in roles if role not in "*_"}
    settings = _settings(op, routine, {**op.attributes, **flags})
    if len(arrays) < inputs.count("*") - (routine == "trsm"):
        raise _refuse(op, "it has too few operands")
    if inputs.count("*") < 3 and len(arrays[0].shape) < 2 - (routine == "pivots_to_permutation"):
        raise _refuse(op, "its operand is not a matrix")
    shape = arrays[0].shape
    # cuSOLVER's gesvd takes only tall matrices, so JAX gives it a wide one by rows, and its factors change places.
    is_by_rows = settings.get("transposed", op.name.endswith("solver_gesvd") and shape[-2:] < shape[:-3:-1])
    names = [{"u": "vt", "vt": "u"}.get(name, name) if is_by_rows else name for name in outputs]
    names = (names + ["_"] * len(op.results))[: len(op.results)]
    _check_layouts(op, names, is_by_rows or routine in ("cholesky_update", "syrk", "pivots_to_permutation"))
    wanted = [(name, result) for name, result in zip(names, op.results, strict=True) if name != "0"]
    settings["gives"] = tuple(name for name, _ in wanted)
    plain = op.replace(operands=arrays, results=tuple(result for _, result in wanted), attributes=settings)
    found = iter(_SPECIAL.get(routine, functools.partial(_add, ROUTINE + routine))(builder, plain))
    return [Value.full(r.type, 0) if name == "0" else next(found) for name, r in zip(names, op.results, strict=True)]


def _check_layouts(op: Op, result_names: Sequence[str], is_by_rows: bool) -> None:
    """A library's kernel takes memory as it lies, so in another layout than its own it would see another array.

    Most take each matrix by columns. Batches and vectors are by rows, which is also XLA's default for a layout that the
    call leaves out. XLA's built-in kernels, whose names are capitalised, and Enzyme's ops take whole arrays.
    """
    if not re.match("@[a-z]", op.name):
        return
    rank = max(len(x.shape) for x in op.operands)
    for side, values, names in ("operand", op.operands, "*" * len(op.operands)), ("result", op.results, result_names):
        layouts = op.get(f"{side}_layouts", ())
        for i, (x, name) in enumerate(zip(values, names, strict=True)):
            by_rows = list(reversed(range(len(x.shape))))
            is_by_columns = len(x.shape) == rank > 1 and not is_by_rows
            kernels = [rank - 2, rank - 1, *by_rows[2:]] if is_by_columns else by_rows
            orders = kernels, layouts[i] if i < len(layouts) else by_rows
            own, given = ([axis for axis in order if axis not in by_rows or x.shape[axis] > 1] for order in orders)
            if given != own and name not in ("_", "0"):
                order = "columns" if is_by_columns else "rows"
                raise _refuse(op, f"its {side} {i} has the layout {given}, where the kernel works by {order}, {own}")


def _add(name: str, builder: Builder, op: Op, **more: Any) -> Sequence[Value]:
    attributes = {key: value for key, value in op.attributes.items() if key in RULES[name].attributes}
    op = op.replace(name=name, attributes=attributes | more)
    return builder.add(op) if all(result.type.is_static for result in op.results) else add_inferred(builder, op)


def _trsm(builder: Builder, op: Op) -> Sequence[Value]:
    a, b, *scales = op.operands
    for alpha in scales:
        if alpha.splat != 1:
            b = builder.apply("multiply", builder.broadcast(alpha, b.shape), b)
    return _add("stablehlo.triangular_solve", builder, op.replace(operands=(a, b)))


def _geqp3(builder: Builder, op: Op) -> Sequence[Value]:
    (a, fixed), (packed, pivots, tau) = op.operands, op.results
    if (marks := constant_value(builder, fixed)) is None or np.any(marks):
        raise _refuse(op, "it may hold some columns in place")
    choice = op.replace(operands=(a,), results=(Value(a.type), pivots))
    a, pivots = _add(ROUTINE + "pivot_columns", builder, choice, gives=("a", "pivots"))
    factoring = op.replace(operands=(a,), results=(packed, tau))
    packed, tau = _add(ROUTINE + "geqrf", builder, factoring, gives=("packed", "tau"))
    return packed, pivots, tau


_SPECIAL: dict[str, Any] = {
    "geqp3": _geqp3,
    "perturbed": functools.partial(_add, ROUTINE + "gtsv", perturb_singular=True),
    "scaled_trsm": lambda builder, op: _trsm(builder, op.replace(operands=op.operands[1:] + op.operands[:1])),
    "trsm": _trsm,
}


def _expanded(pattern: str) -> list[str]:
    """JAX lowers for Intel's GPUs as for AMD's with another prefix, but never did so in the older spellings."""
    names = ["".join(parts) for parts in itertools.product(*(part.split(",") for part in re.split("[{}]", pattern)))]
    current = [name for name in names if re.fullmatch(r"@hip(solver_\w+_ffi|_lu_\w+)", name)]
    return names + [name.replace("@hip", "@oneapi") for name in current]


for _row in filter(None, _SPELLINGS.splitlines()):
    (_pattern,), (_routine,), _inputs, _outputs, _attributes = map(str.split, _row.split("|"))
    _known = " ".join([*_attributes, _LAYOUTS]).replace("_config", "_config:word")
    expansion(*_expanded(_pattern), attributes=_known)(functools.partial(_kernel, _routine, _inputs, _outputs))
