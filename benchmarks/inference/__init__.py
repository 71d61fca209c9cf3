"""Inference on CPUs and GPUs: speed, agreement with float32, and the scoring kernels."""

from cyclopts import App

app = App(name="inference")
app.command("benchmarks.inference.images:compare_image_pipelines", name="images")
app.command("benchmarks.inference.agreement:measure_agreement", name="agreement")
app.command("benchmarks.inference.device_scoring:compare_devices", name="device-scoring")
app.command("benchmarks.inference.kernel:compare_kernels", name="kernel")
app.command("benchmarks.inference.onnx_export:measure_onnx_agreement", name="onnx")
app.command("benchmarks.inference.gpu:run_gpu_benchmarks", name="gpu")
