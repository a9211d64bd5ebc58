"""The package's own exception."""


class UnsupportedError(NotImplementedError):
    """Raised when the implementation that was asked for by name cannot serve the call."""

    @classmethod
    def naming(cls, implementation: str, reason: str) -> "UnsupportedError":
        """:meta private:"""
        return cls(f"implementation={implementation!r} cannot serve this call: {reason}")
