"""A script that runs the methods in float16 on a simulated CUDA device, and prints their error against the CPU's.

A simulated CUDA tensor wraps a CPU tensor. As on a real GPU, mixing devices or dtypes in one operation is an error.
The simulation uses private torch APIs, and covers only forward passes. Usage: simulate_cuda.py PIPELINE_DIRECTORY
"""

import sys

import torch
from conftest import compute_pixel_error
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

import stylelab
from stylelab.engine.cuda_graphs import CudaGraphCache

aten = torch.ops.aten
CROSS_DEVICE_OPERATORS = {aten.copy_.default, aten.index.Tensor}
SLOW_FLOAT16_OPERATORS = {
    aten.convolution.default,
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
}


class SimulatedCudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        layout = {
            "strides": cpu_tensor.stride(),
            "storage_offset": cpu_tensor.storage_offset(),
            "dtype": cpu_tensor.dtype,
        }
        wrapper = torch.Tensor._make_wrapper_subclass(cls, cpu_tensor.shape, device="cuda:0", **layout)
        wrapper.cpu_tensor = cpu_tensor
        return wrapper

    def __tensor_flatten__(self):
        return ["cpu_tensor"], None

    @staticmethod
    def __tensor_unflatten__(inner_tensors, *_):
        return SimulatedCudaTensor(inner_tensors["cpu_tensor"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch_on_cpu(operator, args, kwargs or {})


class SimulatedCudaMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch_on_cpu(operator, args, kwargs or {})


def map_tensors(function, value):
    """Apply `function` to each tensor in an operator's arguments or outputs. torch's pytree is several times slower."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, item) for item in value])
    return value


def dispatch_on_cpu(operator, args, kwargs):
    """Run `operator` on the CPU, and wrap the outputs that CUDA would leave on the GPU."""
    tensors = []

    def unwrap_tensor(tensor):
        tensors.append(tensor)
        return getattr(tensor, "cpu_tensor", tensor)

    cpu_args = map_tensors(unwrap_tensor, args)
    cpu_kwargs = {name: map_tensors(unwrap_tensor, value) for name, value in kwargs.items()}
    has_cuda_input = any(isinstance(tensor, SimulatedCudaTensor) for tensor in tensors)
    has_cuda_output = torch.device(kwargs["device"]).type == "cuda" if kwargs.get("device") else has_cuda_input
    if not (has_cuda_input or has_cuda_output):
        return operator(*args, **kwargs)
    has_cpu_input = any(tensor.ndim and not isinstance(tensor, SimulatedCudaTensor) for tensor in tensors)
    if (has_cuda_input and has_cpu_input and operator not in CROSS_DEVICE_OPERATORS) or kwargs.get("generator"):
        raise RuntimeError(f"{operator} mixes devices")

    if kwargs.get("device"):
        cpu_kwargs["device"] = torch.device("cpu")
    if operator in SLOW_FLOAT16_OPERATORS and {tensor.dtype for tensor in tensors} == {torch.float16}:
        result = operator(*map_tensors(torch.Tensor.float, cpu_args), **cpu_kwargs).half()
    else:
        result = operator(*cpu_args, **cpu_kwargs)
    if operator._schema.is_mutable:
        if has_cuda_input and has_cuda_output and isinstance(args[0], SimulatedCudaTensor):
            return return_and_correct_aliasing(operator, args, kwargs, args[0])
        return args[0]
    return map_tensors(SimulatedCudaTensor, result) if has_cuda_output else result


def compute_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    """Replaces `scaled_dot_product_attention`, whose backend selection needs a real GPU."""
    assert query.dtype == key.dtype == value.dtype
    inputs = (tensor.float() for tensor in (query, key, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
    return aten._scaled_dot_product_attention_math(*inputs, attn_mask, 0.0, is_causal, scale=scale)[0].to(query.dtype)


def main(checkpoint):
    image_pair = [stylelab.samples.get_path(name) for name in ("cat", "harvest")]
    cases = [
        *((checkpoint, {"method": method}) for method in ("diffusest", "styleid", "style-aligned")),
        (checkpoint, {"method": "adain", "steps": None, "keep_colours": True}),
        ("compact", {"preset": "guided", "texture": False}),
        # At the default stroke_scale, Dual-cLDM would encode the style image at 256 px.
        ("dual-cldm", {"style_scale": 2, "content_scale": 2, "stroke_scale": 0.25}),
    ]

    def stylize_cases(device):
        models = {name: stylelab.load_model(name, device) for name in dict(cases)}
        return [
            stylelab.stylize(*image_pair, models[name], **{"size": 64, "steps": 3} | overrides)
            for name, overrides in cases
        ]

    cpu_results = stylize_cases("cpu")
    torch.cuda._lazy_init = lambda: None
    torch.cuda.mem_get_info = lambda device: (16 * 10**9, 16 * 10**9)
    torch.cuda.get_arch_list, torch.cuda.get_device_capability = lambda: ["sm_75"], lambda device: (7, 5)
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.backends.cudnn.enabled = False
    CudaGraphCache.run = lambda self, key, forward, *inputs: forward(*inputs)  # capture needs a real GPU
    torch.nn.functional.scaled_dot_product_attention = compute_attention
    with SimulatedCudaMode():
        try:
            torch.ones(2, device="cuda") + torch.ones(2)
            sys.exit("the simulation accepted an operation on a CPU tensor and a CUDA tensor")
        except RuntimeError:
            cuda_results = stylize_cases("cuda")
    for cuda_result, cpu_result in zip(cuda_results, cpu_results, strict=True):
        pixel_error = compute_pixel_error(cuda_result.image, cpu_result.image)
        print(cuda_result.model, cuda_result.settings.method, cuda_result.precision, round(pixel_error, 2))


if __name__ == "__main__":
    main(sys.argv[1])
