"""A Python for the tests' commands that starts at once, where a real one spends 8 s on torch and transformers.

It is a small program that hands its arguments, folder, variables and streams to a server, which has loaded the
libraries. The server forks, so each command is a real process, with real signals and statuses.
A script of this checkout also finds our modules loaded. Any other command imports its own.
Give a test `sys.executable` instead if it is about what Python imports, its hash seed, or how it starts or shuts down.
"""

import contextlib
import gc
import importlib
import json
import logging
import os
import runpy
import shlex
import shutil
import signal
import socket
import sys
import threading
import traceback

LIGHT = "bm25s filelock openai.resources.chat openai.resources.models rank_bm25 tqdm typeguard tyro yaml"
HEAVY = f"""{LIGHT} bitsandbytes matplotlib.backends.backend_agg matplotlib.figure peft pytest scipy.stats
torch.distributed.checkpoint torch.distributed.fsdp torch.distributed.run torch.nn.attention.bias
transformers.models.auto.tokenization_auto transformers.models.llama.modeling_llama"""
ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


@contextlib.contextmanager
def served(libraries):
    """Gives the program's path, or the real Python's where a fork is not safe: on macOS, and with CUDA."""
    import subprocess
    import tempfile

    if sys.platform != "linux" or shutil.which("nvidia-smi"):
        yield sys.executable
        return
    with tempfile.TemporaryDirectory() as folder:
        program, address = f"{folder}/python", f"{folder}/socket"
        with open(program, "w") as file:
            file.write(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-S", __file__, "ask", address])} "$@"\n')
        os.chmod(program, 0o700)
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            line = [sys.executable, __file__, "serve", str(listener.fileno()), program, *libraries.split()]
            server = subprocess.Popen(line, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
        with server:  # which closes its stdin
            yield program


def ask(address, *arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
    answers = connection.makefile()
    process = int(answers.readline())
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda number, _: os.kill(process, number))
    sys.exit(int(answers.readline()))


def serve(descriptor, program, *libraries):
    listener = socket.socket(fileno=int(descriptor))
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()  # it ends with the tests
    connection, _ = listener.accept()  # nothing is loaded for tests that start no command
    logging.getLogger("bitsandbytes").setLevel("ERROR")  # it would print among the dots
    forget_our_code = load(libraries)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child has to be waited for
    while os.fork():
        connection.close()
        connection, _ = listener.accept()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    arguments, folder, variables = json.loads(connection.makefile().readline())
    process = os.fork()
    if process:
        watch(process, connection)
    connection.close()
    take_on(streams, folder, variables)
    sys.executable = variables.get("QUICK_PYTHON_IS", program)  # so that what it starts is quick too
    if "PYTHONPATH" in variables or not any(word.startswith(f"{ROOT}/") for word in arguments[:3]):
        forget_our_code()  # it is no script of this checkout, so it finds its own
    status = status_of(arguments)
    sys.stdout.flush()
    os._exit(status)


def load(libraries):
    """Also loads our scripts, and does what each would do first. Returns a function that takes them out again."""
    import quick_libraries

    quick_libraries.speed_up_python()
    quick_libraries.speed_up_tyro()
    for library in libraries:
        importlib.import_module(library)
    finders = list(sys.meta_path)
    sys.path.append(ROOT)
    import evaluate
    import train_grpo
    from skillforge.command_line import launch
    from skillforge.recipes import one_process
    from skillforge.resuming import code

    code._with_imports(code.CHECKOUT.glob("*.py"), code.CHECKOUT)  # which keeps what it has parsed, by content
    for kind in evaluate.Evaluate, train_grpo.TrainGrpo:
        launch({kind: id}, "", ["--out", "unused"])
    if "peft" in libraries:
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        get_checkpoint_conversion_mapping("llama")  # its first call builds those of all families
        quick_libraries.speed_up_transformers()
        importlib.import_module("skillforge.model.learner")
    sys.path.remove(ROOT)

    def forget():
        sys.meta_path[:] = finders
        one_process._take_out_our_modules()

    return forget


def watch(process, connection):
    """Reports the command's process and its status, and kills it if the one who asked has gone."""
    threading.Thread(target=lambda: (connection.recv(1), os.kill(process, signal.SIGKILL))).start()
    with contextlib.suppress(BrokenPipeError):
        connection.sendall(b"%d\n" % process)
    ending = os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)  # its number stays its own while it can be killed
    with contextlib.suppress(BrokenPipeError):
        connection.sendall(b"%d\n" % (ending.si_status + 128 * (ending.si_code != os.CLD_EXITED)))
    os._exit(0)


def take_on(streams, folder, variables):
    for number, (name, stream) in enumerate(zip(("stdin", "stdout", "stderr"), streams, strict=True)):
        os.dup2(stream, number)
        os.close(stream)
        setattr(sys, name, os.fdopen(number, "w" if number else "r", buffering=1, closefd=False))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[1:1] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))


def status_of(arguments):
    try:
        run_as_python(arguments)
    except SystemExit as stop:
        if not isinstance(stop.code, str):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def run_as_python(arguments):
    while arguments[0] in ("-u", "-X"):
        if arguments.pop(0) == "-X":
            sys._xoptions[arguments.pop(0)] = True
    option = arguments.pop(0) if arguments[0] in ("-c", "-m") else None
    sys.path[0] = os.getcwd() if option else os.path.dirname(os.path.abspath(arguments[0]))
    sys.argv = arguments
    if option == "-c":
        exec(arguments[0], {"__name__": "__main__"})
    elif option == "-m":
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    {"ask": ask, "serve": serve}[sys.argv[1]](*sys.argv[2:])
