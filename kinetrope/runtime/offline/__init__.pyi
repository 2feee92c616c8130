from . import harness as harness
