"""A C++ plug-in and the Python module use one copy of the library."""

from jobs import BUILD_DIR, python, succeed


def test_tensors_take_their_memory_from_a_plugins_allocator() -> None:
    program = f"""
        import ctypes
        plugin = ctypes.CDLL("{BUILD_DIR}/lib/libtest_plugin.so")
        sm.empty((1024,), dtype=sm.int32, device="cpu")
        print(plugin.plugin_bytes_allocated())
        """
    assert succeed(*python(program)).split() == ["4096"]
