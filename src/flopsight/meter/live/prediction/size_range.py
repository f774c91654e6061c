"""The input sizes at which a cost formula has been observed, and so may be trusted."""

from operator import le

from flopsight.meter.live.inputs import Size
from flopsight.meter.live.routes.route import Route

Sizes = tuple[Size, ...]
# A weighted sum of dimensions that has had one value in every call: the weight of each, by index.
_Relation = dict[int, float]

# An argument with more values than this is a name or an id, and no choice of what to run.
_MOST_WORDS = 16
# A greater whole number is an amount, such as a count of tokens.
_MOST_CHOICES = 64
_ROUNDING = 1e-7
_MOST_REMEMBERED = 256
_DIMENSIONS_OF_A_ROUTE = len(Route._fields)


def dimensions(sizes: Sizes) -> list[float]:
    """The dimensions of the tensors, and the arguments that are numbers, in one list."""
    values: list[float] = []
    for size in sizes:
        if isinstance(size, tuple):
            values += size
        elif not isinstance(size, str):
            values.append(size)
    return values


def route_in(sizes: Sizes) -> Route:
    """The sizes that a cost formula takes are those of a call's arguments, and then its route."""
    route = sizes[-1]
    assert isinstance(route, Route)
    return route


def choices_in(sizes: Sizes) -> Sizes:
    """The arguments that may choose a branch, such as a task's name or number."""
    return tuple(
        [
            size
            for size in sizes
            if isinstance(size, str) or (isinstance(size, int) and 0 <= size < _MOST_CHOICES)
        ]
    )


class SizeRange:
    """Each dimension's least and greatest value, and the linear relations that have always held.

    A fit knows nothing of a dimension that never changed, or of two that always changed together.
    The last dimensions are the call's route. Where that follows from the inputs, as in
    a recurrent loop, a call that breaks the relation has taken another branch.
    """

    def __init__(self) -> None:
        self._first: list[float] = []
        self._lowest: list[float] = []
        self._highest: list[float] = []
        self._relations: list[_Relation] = []
        self._words: set[str] = set()
        # What `covers` compares with, worked out ahead since it is asked of every new size.
        self._floors: list[float] = []
        self._ceilings: list[float] = []
        self._relations_of_varied: list[_Relation] = []
        # Pricing one call asks about its sizes several times.
        self._lately_covered: set[Sizes] = set()

    def widen(self, sizes: Sizes) -> None:
        self._lately_covered.clear()
        values = dimensions(sizes)
        if len(values) != len(self._first):
            self._first = self._lowest = self._highest = values
            self._relations = [{index: 1.0} for index in range(len(values))]
        self._lowest = list(map(min, self._lowest, values))
        self._highest = list(map(max, self._highest, values))
        self._drop_broken_relation(values)
        bounds = list(zip(self._lowest, self._highest, strict=True))
        self._floors = [low - (high - low) / 2 for low, high in bounds]
        self._ceilings = [high + (high - low) / 2 for low, high in bounds]
        # A dimension that never changed is held by its floor and its ceiling.
        varied = {index for index, (low, high) in enumerate(bounds) if low != high}
        self._relations_of_varied = [each for each in self._relations if varied.intersection(each)]
        if len(self._words) < _MOST_WORDS:
            self._words.update(size for size in sizes if isinstance(size, str))

    def covers(self, sizes: Sizes, route_is_known: bool = True) -> bool:
        """Whether the sizes are within those seen, or past them by at most half of their range."""
        if sizes in self._lately_covered:
            return True
        if not self._is_within_range(sizes, route_is_known):
            return False
        if route_is_known:
            if len(self._lately_covered) >= _MOST_REMEMBERED:
                self._lately_covered.clear()
            self._lately_covered.add(sizes)
        return True

    def _is_within_range(self, sizes: Sizes, route_is_known: bool) -> bool:
        values = dimensions(sizes)
        if len(values) != len(self._first):
            return False
        if not (all(map(le, self._floors, values)) and all(map(le, values, self._ceilings))):
            return False
        route_index = len(values) - _DIMENSIONS_OF_A_ROUTE
        for relation in self._relations_of_varied:
            if (route_is_known or max(relation) < route_index) and self._change(relation, values):
                return False
        return self._knows_words(sizes)

    def has_varied_as(self, sizes: Sizes) -> bool:
        """Whether the sizes differ from those seen only in ways in which those have differed."""
        values = dimensions(sizes)
        if len(values) != len(self._first):
            return False
        is_broken = any(self._change(relation, values) for relation in self._relations)
        return not is_broken and self._knows_words(sizes)

    def most_growth(self, sizes: Sizes) -> float:
        """How many times the work of the calls that were seen such a call may do. At least 1.

        Attention grows with the square of a dimension. Further weights may each do more work than
        the others, so they count twice.
        """
        values = dimensions(sizes)
        if len(values) != len(self._highest):
            return 1.0
        pairs = zip(values, self._highest, strict=True)
        growths = [max(1.0, value / highest) if highest >= 1 else 1.0 for value, highest in pairs]
        *of_inputs, of_weights, of_nodes = growths
        return max([of_nodes, *of_inputs]) ** 2 * (2 * of_weights if of_weights > 1 else 1)

    def _knows_words(self, sizes: Sizes) -> bool:
        if len(self._words) >= _MOST_WORDS:
            return True
        return self._words.issuperset([size for size in sizes if isinstance(size, str)])

    def _change(self, relation: _Relation, values: list[float]) -> float:
        change = scale = 0.0
        for index, weight in relation.items():
            term = weight * (values[index] - self._first[index])
            change += term
            scale += abs(term)
        return change if abs(change) > _ROUNDING * scale else 0.0

    def _drop_broken_relation(self, values: list[float]) -> None:
        """One step of Gaussian elimination: the first broken relation mends the others, and goes.

        The route's relations are the last, so its dimensions never enter an input's.
        """
        broken = [relation for relation in self._relations if self._change(relation, values)]
        if not broken:
            return
        dropped, *others = broken
        self._relations.remove(dropped)
        for relation in others:
            factor = self._change(relation, values) / self._change(dropped, values)
            for index, weight in dropped.items():
                old = relation.pop(index, 0.0)
                if abs(old - factor * weight) > _ROUNDING * abs(old):
                    relation[index] = old - factor * weight
