import io
import zipfile


def wheel(name, version, **modules):
    """The content of a Python wheel."""
    content, info = io.BytesIO(), f"{name.replace('-', '_')}-{version}.dist-info"
    with zipfile.ZipFile(content, "w") as archive:
        for module, source in modules.items():
            archive.writestr(f"{module}.py", source)
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr(f"{info}/RECORD", "")
    return content.getvalue()
