"""Builds CUDA libraries that compute nothing, on which ONNX Runtime's real CUDA provider runs.

Each library counts the calls of a function as `n_NAME`. The "GPU's memory" is ordinary memory.
As on a GPU, a call that is not allowed while a CUDA graph is being captured fails, and spoils it.
"""

import re
import subprocess
import sysconfig
from pathlib import Path

SITE = Path(sysconfig.get_paths()["purelib"])
PROVIDER = SITE / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
DRIVER, CUDNN = "libcuda.so.1", "libcudnn.so.9"
LIBRARIES = DRIVER, "libcudart.so.13", "libcublasLt.so.13", "libcublas.so.13", "libcurand.so.10"

PRELUDE = """
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <driver_types.h>
long bytes, capacity = 24l << 30, uploads, downloads, plans, capturing, spoiled, spoils, forbidden;
#define NOT_IN_CAPTURE if (capturing) { forbidden++; spoiled = 1; return 900; }
static void *block(size_t n) {
    size_t *p = mmap(0, n + 512, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *p = n;
    return p + 32;
}
"""
# The wheels' headers include this one, and do not ship it.
HOST_DEFINES = """
#define __device_builtin__
#define __host__
#define __device__
#define __inline__ inline
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __attribute__((aligned(n)))
#define CUDARTAPI
#define __cudart_builtin__
"""
COPY = "void *to, void *from, size_t n, int kind"
COPYING = "uploads += kind == 1; downloads += kind == 2; if (kind != 3) memmove(to, from, n);"
HANDLE = "void **p", "*p = malloc(8);"
NO_SIZE = "void *a, void *b, void *c, void *d, size_t *p", "*p = 0;"
# Parameters and body. Any other function only counts its calls and returns success.
BODIES = {
    "cudaMalloc": (
        "void **p, size_t n",
        "NOT_IN_CAPTURE if (bytes + n > capacity) return 2; bytes += n; *p = block(n);",
    ),
    "cudaFree": (
        "size_t *p",
        "NOT_IN_CAPTURE if (p) { bytes -= p[-32]; munmap(p - 32, p[-32] + 512); }",
    ),
    "cudaMallocHost": ("void **p, size_t n", "NOT_IN_CAPTURE *p = block(n);"),
    "cudaHostAlloc": ("void **p, size_t n", "NOT_IN_CAPTURE *p = block(n);"),
    "cudaMemcpy": (COPY, "NOT_IN_CAPTURE " + COPYING),
    "cudaMemcpyAsync": (COPY, COPYING),
    "cudaStreamSynchronize": ("", "NOT_IN_CAPTURE"),
    "cudaDeviceSynchronize": ("", "NOT_IN_CAPTURE"),
    "cudaStreamBeginCapture": ("", "capturing = 1; spoiled = spoils;"),
    "cudaStreamIsCapturing": ("void *s, int *p", "*p = capturing;"),
    "cudaStreamEndCapture": (
        "void *s, void **p",
        "capturing = 0; if (spoiled) return 901; *p = malloc(8);",
    ),
    "cudaLaunchHostFunc": ("void *s, void (*f)(void *), void *a", "f(a);"),
    "cudaGetDeviceCount": ("int *p", "*p = 1;"),
    "cudaGetDevice": ("int *p", "*p = 0;"),
    "cudaGetDeviceProperties": (
        "struct cudaDeviceProp *p",
        """memset(p, 0, sizeof *p); strcpy(p->name, "hollow"); p->major = 8; p->minor = 9;
        p->warpSize = 32; p->multiProcessorCount = 58; p->totalGlobalMem = capacity;
        p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
        p->maxThreadsDim[2] = 64; p->maxThreadsPerMultiProcessor = 1536;
        p->sharedMemPerBlock = 49152; p->maxGridSize[0] = 2147483647;
        p->maxGridSize[1] = p->maxGridSize[2] = 65535;""",
    ),
    "cudaDeviceGetAttribute": (
        "int *p, int a",
        "*p = a == 75 ? 8 : a == 76 ? 9 : a == 10 ? 32 : a == 16 ? 58 : 1024;",
    ),
    "cudaMemGetInfo": ("size_t *a, size_t *b", "*a = capacity - bytes; *b = capacity;"),
    "cudaRuntimeGetVersion": ("int *p", "*p = 13000;"),
    "cudaDriverGetVersion": ("int *p", "*p = 13000;"),
    "cudaGetErrorName": ("", 'return (long)"hollow";'),
    "cudaGetErrorString": ("int e", 'return (long)(e == 2 ? "out of memory" : "in a capture");'),
    "__cudaRegisterFatBinary": ("", "static void *handle; return (long)&handle;"),
    "cudnnGetErrorString": ("", 'return (long)"hollow";'),
    "cudnnGetVersion": ("", "return 92400;"),
    "cudnnGetCudartVersion": ("", "return 13000;"),
    "cudnnGetReductionWorkspaceSize": NO_SIZE,
    "cudnnGetReductionIndicesSize": NO_SIZE,
    "cudnnBackendCreateDescriptor": ("int type, void **p", "*p = malloc(8);"),
    "cudnnBackendGetAttribute": (
        "void *d, int name, int type, long wanted, long *count, void *out",
        """if (count) *count = !(name == 302 || name == 1302 || name == 1303 || name == 1305);
        if (out && wanted > 0) memset(out, 0, type == 3 ? 8 : type == 23 ? 4 : type == 24);
        plans += name == 202 && wanted > 0;""",
    ),
}
CREATES = re.compile(r"cuda(Stream|Event)Create|cudaGraphInstantiate|cublas(Lt)?Create|cudnnCreate")


def build(folder):
    """Returns the libraries' paths. It needs gcc and nm."""
    (folder / "crt").mkdir(parents=True)
    (folder / "crt/host_defines.h").write_text(HOST_DEFINES)
    for library, names in (functions := _functions()).items():
        source = PRELUDE
        for name in names:
            parameters, body = BODIES.get(name, HANDLE if CREATES.match(name) else ("", ""))
            source += f"long n_{name}; long {name}({parameters}) {{n_{name}++; {body} return 0;}}\n"
        (versions := folder / "versions").write_text(f"{library} {{ global: *; }};")
        command = ["gcc", "-w", "-shared", "-fPIC", f"-I{folder}", f"-I{SITE}/nvidia/cu13/include"]
        command += [f"-Wl,-soname,{library},--version-script={versions}", "-o", folder / library]
        subprocess.run([*command, "-xc", "-"], input=source, text=True, check=True)
    return [folder / library for library in functions]


def _functions():
    names = {library: set() for library in LIBRARIES}
    names[DRIVER].add("cuInit")
    for name, library in _symbols(PROVIDER, "--undefined-only"):
        if library in names or re.match("cu[A-Z]", name):
            names[library if library in names else DRIVER].add(name)
    defined = _symbols(SITE / "nvidia/cudnn/lib" / CUDNN, "--defined-only")
    return names | {CUDNN: {name for name, _ in defined if name.startswith("cudnn")}}


def _symbols(library, which):
    lines = subprocess.check_output(["nm", "-D", which, library], text=True).splitlines()
    return [line.split()[-1].partition("@")[::2] for line in lines]
