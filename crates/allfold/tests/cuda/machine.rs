//! Which driver there is, and who may use this process's context.

use std::any::Any;
use std::ffi::{CStr, c_int, c_void};
use std::sync::RwLock;

use allfold::cuda::Device;

use crate::harness::{is_rank, say_skipped};

/// Where this is set, a machine without a driver fails the tests.
const REQUIRE_VARIABLE: &str = "TEST_REQUIRE_CUDA";

static CONTEXT: RwLock<()> = RwLock::new(());

/// Whether the test has to be skipped. If so, this has said why.
pub fn lacks_driver() -> bool {
    // A rank's first driver call is the test's to make.
    let Some(obstacle) = (!is_rank()).then(|| Device::new(0).err()).flatten() else {
        return false;
    };
    assert!(std::env::var_os(REQUIRE_VARIABLE).is_none(), "{obstacle}");
    say_skipped("there is no CUDA device");
    true
}

/// Like [`lacks_driver`], for a test that needs the double's switches.
pub fn lacks_double() -> bool {
    lacks_driver() || !is_double() && (say_skipped("it needs the test double"), true).1
}

pub fn is_double() -> bool {
    !symbol(c"double_is_here").is_null()
}

/// Leave to use the device in the test runner's own process.
pub struct Turn {
    pub device: Device,
    _guard: Box<dyn Any>,
}

/// `None` if the test has to be skipped.
pub fn beside_others() -> Option<Turn> {
    (!lacks_driver()).then(|| Turn { _guard: Box::new(CONTEXT.read()), device: device_of(0) })
}

/// For a test that stalls or captures a stream. Another test's `cuMemFree` would wait for it.
pub fn alone() -> Option<Turn> {
    (!lacks_driver()).then(|| Turn { _guard: Box::new(CONTEXT.write()), device: device_of(0) })
}

/// Ranks are dealt out to all the devices that there are.
pub fn device_of(rank: usize) -> Device {
    Device::new(rank % Device::count().unwrap()).unwrap()
}

/// Halts all streams of the double in this process, until it is dropped.
pub struct Freeze(());

impl Freeze {
    pub fn begin() -> Self {
        set_frozen(true);
        Self(())
    }
}

impl Drop for Freeze {
    fn drop(&mut self) {
        set_frozen(false);
    }
}

fn set_frozen(is_frozen: bool) {
    let address = symbol(c"double_freeze");
    assert!(!address.is_null(), "only the double can be frozen");
    // SAFETY: the double defines the function with this type.
    let freeze = unsafe { std::mem::transmute::<*mut c_void, extern "C" fn(c_int)>(address) };
    freeze(is_frozen.into());
}

fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: both names are C strings, and the library is never closed.
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        if library.is_null() { library } else { libc::dlsym(library, name.as_ptr()) }
    }
}
