"""What `accelerate` did."""

from collections import defaultdict
from dataclasses import dataclass, field

NAMES_SHOWN = 3


class PassedOver(Exception):
    """A block is left as it is. The message says why."""


@dataclass(repr=False)
class Report:
    """Its keys are names from `named_modules`, where "" is the model itself."""

    fused: dict[str, str] = field(default_factory=dict)  # what was fused there
    passed_over: dict[str, str] = field(default_factory=dict)  # why
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = []
        for title, entries in (("Fused", self.fused), ("Passed over", self.passed_over)):
            lines.append(f"{title}: {len(entries)}")
            groups = defaultdict(list)
            for name, text in entries.items():
                groups[text].append(name or "the model")
            for text, names in groups.items():
                more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
                lines.append(f"  {', '.join(names[:NAMES_SHOWN])}{more}: {text}")
        return "\n".join(lines + self.notes)
