"""Builds a compiled `Program` into native code, stores it, and launches it.

    Program --build--> Image <--saved--> file
                         |
                     Executable      checks a call (arguments, binding), then enters the code

Nothing here imports the compiler, so loading a saved module stays quick.
"""
