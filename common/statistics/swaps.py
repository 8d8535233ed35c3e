"""Tells from a site's confusion counts whether it has two labels the other way round."""

from scipy.special import bdtr

from fedprompt.common.tasks.scores import Cell

# The chance that a model which only guesses between the two classes looks like a swap.
_CHANCE = 0.01


def find_swap(cells: list[Cell], patients_a_case: float) -> tuple[int, int] | None:
    """Two classes that the model mostly takes for each other. A patient's cases count as one."""
    counts = {(true, guess): count * patients_a_case for true, guess, count in cells}
    sizes = {true: sum(n for (own, _), n in counts.items() if own == true) for true, _ in counts}
    mostly = {pair for pair, count in counts.items() if 2 * count > sizes[pair[0]]}
    for first, second in sorted(mostly):
        if first < second and (second, first) in mostly:
            right = round(counts.get((first, first), 0) + counts.get((second, second), 0))
            swapped = round(counts[first, second] + counts[second, first])
            if bdtr(right, right + swapped, 0.5) < _CHANCE:
                return first, second
    return None
