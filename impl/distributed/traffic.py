"""An entry of the traffic ledger."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traffic:
    """What one rank has spent on one kind of collective. Subtract two to measure a stretch."""

    calls: int = 0
    payload_bytes: int = 0  # the size of the tensors handed in
    sent_bytes: int = 0  # moved between this rank and peers, as the transport counted it
    seconds: float = 0.0  # waiting included

    def __add__(self, other: "Traffic") -> "Traffic":
        return self._plus(other, 1)

    def __sub__(self, other: "Traffic") -> "Traffic":
        return self._plus(other, -1)

    def _plus(self, other: "Traffic", sign: int) -> "Traffic":
        return Traffic(
            self.calls + sign * other.calls,
            self.payload_bytes + sign * other.payload_bytes,
            self.sent_bytes + sign * other.sent_bytes,
            self.seconds + sign * other.seconds,
        )
