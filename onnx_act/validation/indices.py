"""Finds the tables that a model's integer inputs index, so that generated values can cover them."""

from ..models.scope import Node, Scope, attributes

# fmt: off
KEEP_VALUES = frozenset((
    "Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Slice", "Split",
    "Expand", "Tile", "Pad", "Gather", "GatherElements", "Abs", "Clip",
))
# fmt: on
"""Each passes the values of its first input on, at least those that are valid indices."""
LOOKUPS = ("Gather", "GatherElements", "GatherBlockQuantized")


def table_size(root: Scope, name: str) -> int | None:
    """How many values from zero up are valid in every table that the input reaches. None if that is not known."""
    sizes: list[int | None] = []
    shifts = {name: 0}
    """For each value that holds the input's numbers, what has been added to them."""
    for scope in root.walk():
        for node in scope.nodes:
            for at, source in enumerate(node.input):
                if source not in shifts:
                    continue
                if _is_lookup(node, at):
                    rows = _rows(scope, node, at)
                    sizes.append(None if rows is None else rows - shifts[source])
                elif (added := _added(scope, node, at)) is not None:
                    shift = shifts[source] + added
                    for output in node.output:  # Where(id < 0, id + rows, id) leaves an id from zero up as it is
                        shifts[output] = min(shift, shifts.get(output, shift))
    known = [size for size in sizes if size is not None and size > 0]
    return min(known) if known and len(known) == len(sizes) else None


def _is_lookup(node: Node, at: int) -> bool:
    if node.op_type == "EmbedLayerNormalization":
        return at in (0, 1)
    return (node.op_type in LOOKUPS and at == 1) or (node.op_type == "OneHot" and at == 0)


def _rows(scope: Scope, node: Node, at: int) -> int | None:
    if node.op_type == "OneHot":
        depth = scope.constant(node.input[1])
        return int(depth.item()) if depth is not None and depth.size == 1 else None
    if node.op_type == "EmbedLayerNormalization":
        table, axis = node.input[2 if at == 0 else 4], 0  # of words, or of segments
    else:
        settings = attributes(node)
        table, axis = node.input[0], settings.get("axis", settings.get("gather_axis", 0))
    shape = scope.type(table).shape or ()
    rows = shape[axis] if -len(shape) <= axis < len(shape) else None
    return rows if isinstance(rows, int) else None


def _added(scope: Scope, node: Node, at: int) -> int | None:
    """The most that the node adds to the input at this position. None if its result holds other numbers."""
    if node.op_type in KEEP_VALUES:
        return 0 if at == 0 else None
    if node.op_type in ("Concat", "Min", "Max") or (node.op_type == "Where" and at > 0):
        return 0
    if node.op_type == "Add" and len(node.input) == 2:
        offset = scope.constant(node.input[1 - at])
        if offset is not None and offset.size and offset.dtype.kind in "iu" and offset.min() >= 0:
            return int(offset.max())
    return None
