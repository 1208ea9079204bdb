"""Compiles the few functions that must run while Python cannot."""


def compile_function(assembly: str, name: str) -> int:
    """The address of a function in LLVM's assembly, which may call the C library.

    Call this on the job's thread, which cannot then fork meanwhile.
    """
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(assembly), machine)
    engine.finalize_object()
    address = engine.get_function_address(name)
    # The code is never freed, since a thread may still be in it while Python exits.
    engine.detach()
    return int(address)
