"""What pyproject.toml cannot say: the package list, and a .pth file beside the package."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

# DeepSpeed imports any top-level `op_builder` it finds, so these install inside ds_xpu.
NESTED = {"ds_xpu.op_builder": "op_builder", "ds_xpu.csrc": "csrc"}
KERNEL_FOLDERS = {f"ds_xpu.csrc.{path.parent.name}" for path in Path("csrc").glob("*/*.?pp")}


class BuildWithPth(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from build_lib.
        install_lib = self.get_finalized_command("install").install_lib
        target = Path(install_lib if self.editable_mode else self.build_lib)
        target.mkdir(parents=True, exist_ok=True)
        self.copy_file("ds_xpu_hook.pth", str(target / "ds_xpu_hook.pth"))


setup(
    packages=[*find_packages(include=["ds_xpu", "ds_xpu.*"]), *NESTED, *KERNEL_FOLDERS],
    package_dir={"ds_xpu": "ds_xpu", **NESTED},
    package_data={"": ["*.cpp", "*.hpp", "no_opencl/CL/*.h", "*.json", "*.toml", "py.typed"]},
    cmdclass={"build_py": BuildWithPth},
)
