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


def test_a_plugins_op_is_called_and_differentiated() -> None:
    program = f"""
        import ctypes
        ctypes.CDLL("{BUILD_DIR}/lib/libtest_plugin.so")
        x = sm.ones((2,)).requires_grad_()
        scale = sm.find_op("plugin_scale")
        scale(scale(x), by=3).sum().backward()
        print(*x.grad.tolist())
        """
    assert succeed(*python(program)).split() == ["6.0", "6.0"]
