"""The cause of a wrong result in words, with its fix."""

from pipeline.findings.traffic import spelt_axes
from pipeline.results.location import Fault, FaultEdit

_ALONG_SHARDED_DIMENSION = {
    "cumsum": "pipeline.ops.cumsum",
    "top_k": "pipeline.ops.top_k",
    "fft": "pipeline.ops.fftn",
    "scatter": "pipeline.ops.at",
    "scatter-add": "pipeline.ops.at",
    "concatenate": "pipeline.ops.concatenate",
}
_REDUCTIONS = {"psum": "sum", "pmean": "mean", "pmax": "maximum", "pmin": "minimum"}
_COMPARISONS: dict[str | None, str] = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_REPLICATING = "jax.lax.with_sharding_constraint(..., P())"


def cause_sentences(fault: Fault) -> tuple[str, str, str | None]:
    """The cause, the advice, and the code in that that can be pasted: the user's own text, where it could be read."""
    cause, advice, code = _compiler(fault) if fault["cause"] == "compiler" else _in_the_text(fault)
    if fault["edits"]:
        return cause, " ".join(map(_edit, fault["edits"])), fault["edits"][0]["new"]
    return cause, advice.replace("{}", f"`{code}`"), code


def _edit(edit: FaultEdit) -> str:
    where = f"In a copy of {edit['source']}, which one device runs too," if edit["shared"] else f"At {edit['source']},"
    return f"{where} replace `{edit['old']}` with `{edit['new']}`."


def _in_the_text(fault: Fault) -> tuple[str, str, str | None]:
    """The cause; the advice, with {} for its code; and the code."""
    axes = spelt_axes(fault["axes"])
    name, instead, origin = fault["operation"], fault["instead"], fault["origin"]
    line = f"{'The gradient of ' * fault['backward']}{fault['source'] or 'a library'}"
    value = f"the {'gradient of' if fault['origin_backward'] else 'value from'} {origin}" if origin else "that value"
    specs = f"workload's {name}" if name.isupper() else f"{name} of the shard_map at {fault['source']}"
    part = next((word for call, word in _REDUCTIONS.items() if f"{call}(" in (instead or "")), "part")
    match fault["cause"]:
        case "mean_of_means":
            total = f"jax.lax.psum(total, {axes})" if instead == "psum" else "total"
            return (
                f"{line} divides by each device's own count, and the counts differ along {axes}, so what is then "
                "averaged is a mean of unequal means.",
                "Divide by the count of all devices: {}.",
                f"{total} / jax.lax.{instead}(count, {axes})",
            )
        case "summed_twice" if name == "pmean":
            return (
                f"The pmean at {fault['source']} gets a gradient that is summed already: under shard_map JAX sums "
                f"that of a replicated value over {axes}, so the sum is taken twice and divided once.",
                "In place of the pmean, divide by {}.",
                f"jax.lax.axis_size({axes})",
            )
        case "summed_twice":
            by = f"by JAX in the gradient of {origin}" if fault["origin_backward"] else f"at {origin}"
            why = f"is summed already, {by}, so the sum is taken twice" if origin else "is replicated"
            if fault["backward"]:
                advice = "JAX adds this sum for a shard_map with check_vma=False; use {}."
                return f"{line} sums over {axes} a value that {why}.", advice, "check_vma=True"
            return f"{line} sums over {axes} a value that {why}.", "Remove that psum.", None
        case "gradient_summed":
            return (
                f"{line} is summed over {axes}, as JAX does under shard_map for a value that all devices share, "
                "though each device's own is needed.",
                "Differentiate with respect to {}.",
                f'jax.lax.pcast(weights, {axes}, to="varying")',
            )
        case "missing_reduction":
            cause = f"{line} uses {value} as if it were global, but it is only each device's own {part} along {axes}."
            if origin == fault["source"]:
                cause = f"{line} takes a {part} over only each device's shard along {axes}, and uses it as global."
                return cause, f"Write that {part} out, and complete it with {{}}.", instead
            return cause, "Complete it first, with {}.", instead
        case "false_replica" if not instead:
            cause = f"The {specs} leave out {axes}, which says that the result is replicated, but {value} is not."
            return cause, f"Reduce it over {axes}, or name that axis there.", None
        case "false_replica":
            return (
                f"The {specs} leave out {axes}, which says that the result is replicated, but {value} is only each "
                f"device's own {part}.",
                "Return {} there.",
                instead,
            )
        case "wrong_reduction":
            wanted = _REDUCTIONS[instead or ""]
            cause = f"{line} takes the {_REDUCTIONS[name]} over {axes} where the devices' {wanted} is needed."
            if fault["backward"] and instead == "pmean":
                cause = f"{line} is summed over {axes}, as JAX does under shard_map, but each part is a mean's."
                return cause, "Differentiate {} in place of the local loss.", f"jax.lax.pmean(loss, {axes})"
            return cause, "Use {}.", f"jax.lax.{instead}(..., {axes})"
        case "local_index":
            cause = f"{line} counts within each shard, and that local index is used as a global one."
            return cause, "Add {}.", f"jax.lax.axis_index({axes}) * shard_length"
        case "local_length":
            cause = f"{line} divides by the length of one shard, where the global array's is needed."
            return cause, "Multiply that length by {}.", f"jax.lax.axis_size({axes})"
        case "wrong_scale":
            cause = f"{line} is too {'large' if instead == '/' else 'small'} by the number of devices along {axes}."
            return cause, "Append {}.", f"{instead} jax.lax.axis_size({axes})"
        case "same_key":
            cause = f"{line} draws with one key on every device along {axes}, so all their shards get the same numbers."
            return cause, "Draw with {}.", f"jax.random.fold_in(key, jax.lax.axis_index({axes}))"
        case "different_keys":
            cause = f"{line} draws with a key that differs along {axes}, for a value that those devices share."
            return cause, f"Do not fold the index along {axes} into this key.", None
        case "wrong_axis":
            return f"{line} gives `{name}` the mesh axis {axes}, which is not the one meant.", "Give it {}.", instead
        case "wrong_direction":
            cause = f"The ppermute at {fault['source']} sends the wrong way along {axes}."
            return cause, "Its pairs are (source, destination); swap them.", None
        case "wrong_pairs" if instead:
            return f"The ppermute at {fault['source']} does not send to the neighbours meant.", "Give it {}.", instead
        case "wrong_pairs":
            return f"A ppermute at {fault['source']} moves what is in its place already.", "Remove it.", None
        case "not_sent":
            cause = f"The value from {fault['source']} stays on its device, but a neighbour along {axes} needs it."
            return cause, "Send it with {}.", instead
        case "wrong_offset" if instead in _COMPARISONS:
            return f"{line} has a bound that is off by 1.", f"Compare with `{_COMPARISONS[instead]}`.", None
        case "wrong_offset" if instead and name == "slice":
            return f"{line} takes a slice that is off by {instead[1:]}.", f"Move it by {instead}.", None
        case "wrong_offset" if instead:
            return f"{line} has an index that is off by 1.", "Correct the number that it is computed with.", None
        case "wrong_offset":
            cause = f"{line} has an offset that is not where this device's shard starts along {axes}."
            return cause, "That is {}.", f"jax.lax.axis_index({axes}) * shard_length"
        case "wrong_order":
            return f"{line} joins its parts in the wrong order.", f"Swap parts {instead}.", None
        case "misplaced":
            cause = f"The wrong elements were only moved. They all come through the `{name}` of {line} by a way"
            return f"{cause} that no right one takes.", "A halo must hold what the neighbours have there.", None
        case "partitioning_rule":
            cause = (
                f"{line} calls a function with a `custom_partitioning` rule of its own, and what that rule computes "
                "from the shards is not what the function gives for the whole arrays."
            )
            return cause, "Correct the `partition` that `def_partition` was given.", None
        case "wrong_spec":
            cause = f"An entry in the {specs} does not say how its array is sharded."
            return cause, f"For array {fault['position']}, counting from 0, give {{}}.", instead
        case "repeated_index":
            cause = f"{line} sets some elements more than once, and which value stays is not defined."
            return cause, "Make the indices unique, or combine the values with add, max or min.", None
        case _:
            cause = f"{line} works along a dimension that is sharded over {axes}, so each device sees only its shard."
            if name in _ALONG_SHARDED_DIMENSION:
                cause += f" Outside shard_map, {_ALONG_SHARDED_DIMENSION[name]} does it without a gather."
            return cause, "Apply it to {}, and keep this device's shard.", instead


def _compiler(fault: Fault) -> tuple[str, str, str | None]:
    what = f"`{fault['operation']}`" if fault["operation"] else "line"
    cause = f"This is a fault of the compiler: the program is right as written, and XLA partitions this {what} wrongly."
    match fault["instead"]:
        case "clamp":
            cause += " It does not move a start beyond the end of a sharded dimension back, as one device does."
            return cause, "Clamp the start yourself, or use {}.", "pipeline.ops.update_slice"
        case "plain_specs":
            return cause, "Take `reduced` and `unreduced` out of the specs, so that the sum is not put off.", None
        case "whole_operands":
            return cause, "Replicate its operands first, with {}, at the cost of a gather.", _REPLICATING
        case "whole_result":
            return cause, "Replicate its operands and its result, with {}, at the cost of a gather.", _REPLICATING
        case _:
            return cause, "No way around it was found; write it with jax.shard_map, and report it to XLA.", None
