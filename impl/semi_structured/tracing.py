"""Has Dynamo put a weight's packed tensors into its graph, in place of the weight.

Left to itself, Dynamo makes a tensor subclass an input of the graph, and every call then unwraps it in Python, which
takes longer than a small product. It never looks inside `__torch_function__` of such a subclass, so we add to its own
table of special functions. Calls with no 2:4 weight are traced as before, and no layer of the model is changed.

Only tensor.py imports this file, and only once Dynamo has been loaded.
"""

import functools
from collections.abc import Callable
from typing import Any

from impl.compat import VariableTracker, dynamo_function_handlers


@functools.cache
def register(subclass: Any) -> None:
    """Has Dynamo trace the functions of `subclass.OPENERS` in place of those that they stand for."""
    handlers = dynamo_function_handlers()  # without them the weight stays whole, which is slower and as right
    for function, opener in subclass.OPENERS.items():
        handlers[function] = _handler(subclass, opener, handlers.get(function))


def _handler(subclass: type, opener: Callable, earlier_handler: Callable | None) -> Callable:
    def handle(function: Any, tracer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Dynamo puts the call into the graph as it is if this gives None."""
        weights = [arg for arg in (*args, *kwargs.values()) if arg.is_tensor() and arg.python_type() is subclass]
        # An exported program keeps its weights whole.
        if len(weights) == 1 and _is_untouched_input(weights[0]) and not tracer.export:
            result = tracer.inline_user_function_return(VariableTracker.build(tracer, opener), list(args), kwargs)
            if result.is_tensor():
                return result
        return earlier_handler and earlier_handler(function, tracer, *args, **kwargs)

    return handle


def _is_untouched_input(weight: Any) -> bool:
    """A graph that has used the weight whole may have written to it, and the packed tensors would not show that."""
    node = weight.as_proxy().node
    return node.op == "placeholder" and not node.users
