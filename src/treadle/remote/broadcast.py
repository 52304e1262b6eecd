"""Arranges workers into two binary trees, down which the blocks of each version flow.

If every worker downloaded from the coordinator, its uplink would carry a version once for each of
them. In a tree, workers that relay pass each block on. But the leaves, which are half of a tree,
would send nothing, and the others would send everything twice.

So there are two trees, one the reverse of the other, and each carries one stripe: half of the
blocks. With four relays:

    stripe 0:  coordinator -> A -> B -> D        stripe 1:  coordinator -> D -> C -> A
                              A -> C                                       D -> B

A relay that has children in one tree is a leaf in the other. So the coordinator and each relay
send a version about once, however many workers there are, and the last worker has it only a few
blocks later than the first.
"""

from collections.abc import Sequence

# The coordinator's position in a tree. The relays have the positions from 0, level by level.
COORDINATOR = -1


def ancestors(name: str, relays: Sequence[str], leaves: Sequence[str], stripe: int) -> list[str]:
    """Return the relays above a worker in one stripe's tree, the nearest first.

    `leaves` are the workers that cannot relay. They are spread evenly over those that can, from
    the bottom of the tree upwards, and the coordinator gets one last.
    """
    tree = list(relays)
    if stripe == 1:
        tree.reverse()

    if name in tree:
        position = _parent(tree.index(name))
    elif name in leaves:
        senders = len(tree) + 1
        position = len(tree) - 1 - leaves.index(name) % senders
    else:
        position = COORDINATOR

    names = []
    while position != COORDINATOR:
        names.append(tree[position])
        position = _parent(position)
    return names


def _parent(position: int) -> int:
    return (position - 1) // 2
