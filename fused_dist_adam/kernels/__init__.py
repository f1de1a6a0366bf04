"""The update, the norm and the sum of a message's parts, on four backends behind one interface."""

from .interface import Addressed, Backend, Column, Formula, Master, Norm, Operands, Precision, Span, Update
from .selection import Backends, backend_status, select_backend

__all__ = [
    "Addressed",
    "Backend",
    "Backends",
    "Column",
    "Formula",
    "Master",
    "Norm",
    "Operands",
    "Precision",
    "Span",
    "Update",
    "backend_status",
    "select_backend",
]
