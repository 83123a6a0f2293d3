"""What the front ends for frameworks share. Nothing here imports a framework."""

from hlocall._importing.self_check import Cotangent, Outcome, Reference, check_against
