"""What a rule is given to work out its fixes."""

from collections.abc import Iterable, Iterator

from pipeline.findings.fixes.respecs import Respecs
from pipeline.findings.fixes.spelling import Definitions, ScriptDefinitions
from pipeline.findings.reading import Reading
from pipeline.findings.traffic import by_line, largest_array_bytes
from pipeline.hlo.purposes import Purpose
from pipeline.program.equations import Equation
from pipeline.results.records import ArrayInfo, Collective, Record


class Workbench:
    def __init__(self, reading: Reading, record: Record) -> None:
        self.reading, self.record = reading, record
        spelling = ScriptDefinitions if record["step"] else Definitions
        self.definitions = spelling(reading.executable, reading.is_user_file)
        self.specs = Respecs(reading, record, self.definitions)

    def maker_of(self, output: ArrayInfo) -> Equation | None:
        return self.reading.equations.maker_of_output((self.record["outputs"] or []).index(output))

    def largest_by_line(self, collectives: Iterable[Collective]) -> Iterator[tuple[str | None, str | None, Purpose]]:
        """Each line, with the use and purpose of its largest collective."""
        for source, alike in by_line(collectives).items():
            largest = max(alike, key=largest_array_bytes)
            if purpose := next(purpose for collective, purpose in self.reading.collectives if collective is largest):
                yield source, largest["use"], purpose
