"""Builds the extensions.

LSTMFAST_WERROR=1 makes C warnings errors, and LSTMFAST_CFLAGS overrides flags such as -O2, which
CFLAGS cannot. LSTMFAST_PORTABLE=1 is for tests: it builds one table, with AVX-512's vector width
and tiles, from plain C that any processor runs.
"""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

# GCC would hoist a tile's loads until its sums spill. Clang does not, and ignores the flag.
NEON_FLAGS = ["-fno-schedule-insns", "-Wno-ignored-optimization-argument"]
# For each architecture, its tables and their flags. pyx/dispatch.h offers the same at run time.
# A table's vector width follows its flags, so they also turn off any wider set in CFLAGS.
ISA_FLAGS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "baseline": ["-mno-avx"],
        "avx2": ["-mavx2", "-mfma", "-mno-avx512f"],
        "avx512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"],
    },
    "arm64": {"neon": NEON_FLAGS},
}
TARGET_PROBE = """
#if defined(__x86_64__)
const char target[] = "targets x86_64";
#elif defined(__aarch64__)
const char target[] = "targets arm64";
#endif
"""
DOT_PROBE = """
#define LF_BITS 32
#include "integers.h"
vec probe(vec sums, factor left, vec right) { return v_add_words(LF_INT8_DOT, sums, left, right); }
"""
NO_DOT_NOTICE = (
    "lstmfast: this assembler lacks the dot-product instructions of the {isa} kernels, so the "
    "build goes on without them. Quantized models give the same results, more slowly."
)
PORTABLE = os.environ.get("LSTMFAST_PORTABLE") == "1"

# These undo -Ofast or -ffast-math in CFLAGS. Either would break the kernels' rounding and checks
# for NaN, and when linking would change the float mode of every process that imports the package.
EXACT_FLAGS = ["-O2", "-fno-fast-math"]
C_FLAGS = [*EXACT_FLAGS, "-g0", "-Wall", *os.environ.get("LSTMFAST_CFLAGS", "").split()]
if os.environ.get("LSTMFAST_WERROR") == "1":
    C_FLAGS += ["-Wextra", "-Werror"]
if PORTABLE:
    C_FLAGS += ["-DLF_PORTABLE", "-Wno-psabi"]
# Without contraction an equation rounds the same way wherever it is inlined.
KERNEL_FLAGS = ["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fno-wrapv"]
OPENMP_FLAGS = [
    (["-fopenmp"], ["-fopenmp"]),
    (["-Xpreprocessor", "-fopenmp"], ["-lomp"]),  # Apple's clang
]
KERNEL_SOURCES = ["pyx/kernel_table.c", *map(str, Path("include").rglob("*.h"))]
CORES = os.cpu_count() or 1


class BuildExtensions(build_ext):
    """Links the kernel tables and OpenMP into the runtime, which the other extensions call."""

    def build_extensions(self) -> None:
        runtime = next(e for e in self.extensions if e.name == "lstmfast._runtime")
        with ThreadPoolExecutor(CORES) as pool:
            tables = [(*isa, bits) for isa in self.find_isas().items() for bits in (32, 64)]
            runtime.extra_objects = list(pool.map(lambda table: self.build_table(*table), tables))
        compile_flags, link_flags = self.find_openmp()
        runtime.extra_link_args = EXACT_FLAGS + link_flags
        runtime.extra_compile_args = C_FLAGS + compile_flags
        runtime.depends += KERNEL_SOURCES
        self.parallel = self.parallel or CORES
        super().build_extensions()

    def build_table(self, isa: str, flags: list[str], bits: int) -> str:
        folder = os.path.join(self.build_temp, f"{isa}_float{bits}")
        target = Path(self.compiler.object_filenames(KERNEL_SOURCES[:1], output_dir=folder)[0])
        newest = max(map(os.path.getmtime, [*KERNEL_SOURCES, "setup.py"]))
        if self.force or not target.exists() or target.stat().st_mtime < newest:
            if bits == 32 and not self.assembles_dot_products(flags):
                print(NO_DOT_NOTICE.format(isa=isa), file=sys.stderr)
                flags = [*flags, "-DLF_NO_DOT"]
            self.compiler.compile(
                KERNEL_SOURCES[:1],
                output_dir=folder,
                macros=[("LF_ISA", isa), ("LF_BITS", str(bits))],
                include_dirs=["include"],
                extra_postargs=C_FLAGS + KERNEL_FLAGS + flags,
            )
        return str(target)

    def assembles_dot_products(self, flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "dot.c")
            probe.write_text(DOT_PROBE)
            try:
                self.compiler.compile(
                    [str(probe)],
                    folder,
                    include_dirs=["include"],
                    extra_postargs=[*flags, "-O1", "-fno-lto", "-w"],
                )
            except CompileError:
                return False
        return True

    def find_isas(self) -> dict[str, list[str]]:
        """The tables for what the compiler targets, which need not be this machine."""
        if PORTABLE:
            return {"portable": []}
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "target.c")
            probe.write_text(TARGET_PROBE)
            (built,) = self.compiler.compile([str(probe)], folder, extra_postargs=["-fno-lto"])
            code = Path(built).read_bytes()
        targets = [name for name in ISA_FLAGS if f"targets {name}".encode() in code]
        isas = {}
        for target in targets:
            # A universal macOS build compiles each file for both architectures at once.
            scope = [f"-Xarch_{target}"] if len(targets) > 1 else []
            for isa, flags in ISA_FLAGS[target].items():
                isas[isa] = [word for flag in flags for word in (*scope, flag)]
        return isas or {"baseline": []}

    def find_openmp(self) -> tuple[list[str], list[str]]:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text("#include <omp.h>\nint main(void) { return omp_get_max_threads(); }\n")
            for compile_flags, link_flags in OPENMP_FLAGS:
                try:
                    objects = self.compiler.compile(
                        [str(probe)], output_dir=folder, extra_postargs=compile_flags
                    )
                    # As an extension is linked, since an executable would not get LDFLAGS.
                    self.compiler.link_shared_object(
                        objects, "probe.so", output_dir=folder, extra_postargs=link_flags
                    )
                except (CompileError, LinkError):
                    continue
                return compile_flags, link_flags
        print("lstmfast: this compiler has no OpenMP, so the build is serial.", file=sys.stderr)
        return [], []


def extension(source: Path) -> Extension:
    return Extension(
        f"lstmfast.{source.stem}",
        [str(source), *(["pyx/team.c"] if source.stem == "_runtime" else [])],
        include_dirs=["include", "pyx", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=C_FLAGS,
        extra_link_args=EXACT_FLAGS,
        depends=["include/kernels.h", *map(str, Path("pyx").glob("*.h"))],
    )


setup(
    cmdclass={"build_ext": BuildExtensions},
    ext_modules=cythonize(
        [extension(source) for source in sorted(Path("pyx/lstmfast").glob("*.pyx"))],
        build_dir="build/cython",
        include_path=["pyx"],
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
            "freethreading_compatible": True,
        },
    ),
)
