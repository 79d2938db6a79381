"""Writing formulas as Python expressions."""

from collections.abc import Callable, Sequence

from .formula import CONSTANT, INPUT, Formula, Signature, Step

type Operand = Expression | float


class Expression:
    """A step of the formula that is being built. Arithmetic on it adds steps."""

    def __init__(self, builder: Builder, position: int) -> None:
        self.builder, self.position = builder, position

    @property
    def step(self) -> Step:
        return self.builder.steps[self.position]

    def apply(self, op: str, *others: Operand) -> Expression:
        return self.builder.apply(op, self, *others)

    def choose(self, if_true: Operand, if_false: Operand) -> Expression:
        return self.apply("Where", if_true, if_false)

    def mul_add(self, factor: Operand, addend: Operand) -> Expression:
        return self.apply("MulAdd", factor, addend)

    def like(self, number: float) -> Expression:
        return self.builder.constant(number)

    def __add__(self, other: Operand) -> Expression:
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> Expression:
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> Expression:
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> Expression:
        return self.apply("Div", other)

    def __rsub__(self, other: float) -> Expression:
        return self.like(other) - self

    def __neg__(self) -> Expression:
        return self.apply("Neg")

    def __abs__(self) -> Expression:
        return self.apply("Abs")

    def __lt__(self, other: Operand) -> Expression:
        return self.apply("Less", other)

    def __gt__(self, other: Operand) -> Expression:
        return self.apply("Greater", other)

    def __and__(self, other: Expression) -> Expression:
        return self.apply("And", other)

    def __or__(self, other: Expression) -> Expression:
        return self.apply("Or", other)

    def __invert__(self) -> Expression:
        return self.apply("Not")


class Builder:
    """Collects steps. A step that is asked for twice is kept once.

    `precision` is the type that polynomials must be accurate for, when primitives are spelled out.
    """

    def __init__(self, input_names: Sequence[str], precision: str = "float64") -> None:
        self.precision = precision
        self.steps: list[Step] = []
        self.inputs: dict[str, Expression] = {}
        self._positions: dict[str, int] = {}
        for name in input_names:
            self.add_input(name)

    def add_input(self, name: str) -> Expression:
        self.inputs[name] = Expression(self, len(self.steps))
        self.steps.append(Step(INPUT))
        return self.inputs[name]

    def constant(self, number: float) -> Expression:
        return self.add(Step(CONSTANT, constant=float(number)))

    def apply(self, op: str, *arguments: Operand) -> Expression:
        expressions = [each if isinstance(each, Expression) else self.constant(each) for each in arguments]
        return self.add(Step(op, tuple(each.position for each in expressions)))

    def add(self, step: Step) -> Expression:
        key = repr(step)  # unlike the step itself, this tells −0 from 0 and finds NaN again
        if key not in self._positions:
            self._positions[key] = len(self.steps)
            self.steps.append(step)
        return Expression(self, self._positions[key])

    def replay(
        self, formula: Formula, inputs: Sequence[Expression], apply: Callable[..., Expression] | None = None
    ) -> list[Expression]:
        """Add another formula's steps, on the given inputs, and return the value of each.

        If `apply` is given, it is called in place of `Builder.apply`, and can put other steps in an operation's place.
        """
        values = list(inputs)
        for step in formula.steps[len(inputs) :]:
            if step.op == CONSTANT:
                values.append(self.constant(step.constant))
            else:
                values.append((apply or self.apply)(step.op, *(values[position] for position in step.arguments)))
        return values

    def rewritten(self, formula: Formula, apply: Callable[..., Expression]) -> Formula:
        """A formula on this builder's inputs, with each operation replaced by what `apply` makes of it."""
        values = self.replay(formula, list(self.inputs.values()), apply)
        return self.finish(formula.signature, [values[position] for position in formula.results])

    def finish(self, signature: Signature, results: Sequence[Expression]) -> Formula:
        """The formula, with its inputs in the signature's order and without the steps that no result needs."""
        whole = Formula(signature, tuple(self.steps), tuple(result.position for result in results))
        moved = {self.inputs[name].position: position for position, name in enumerate(signature.inputs)}
        steps = [Step(INPUT) for _ in moved]
        for position in whole.needed_for(whole.results):
            if position not in moved:
                moved[position] = len(steps)
                step = self.steps[position]
                steps.append(step._replace(arguments=tuple(moved[argument] for argument in step.arguments)))
        return Formula(signature, tuple(steps), tuple(moved[position] for position in whole.results))
