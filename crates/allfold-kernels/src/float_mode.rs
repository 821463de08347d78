//! Makes a fold independent of the calling thread's floating-point mode.
//!
//! Frameworks switch on flush-to-zero, and a library built with `-ffast-math` does so as it loads.
//! Ranks in different modes would get different bits.

/// Whether this thread rounds to nearest, keeps subnormals and traps on nothing.
#[inline]
pub(super) fn is_default() -> bool {
    register::read() & register::MODE_BITS == register::DEFAULT
}

/// Runs `body` in the default mode, then restores the thread's own.
#[cold]
pub(super) fn in_default(body: &mut dyn FnMut()) {
    let saved = register::read();
    // SAFETY: both modes are valid, and `body` is read from where it lies.
    unsafe {
        // The compiler moves arithmetic freely across a change of mode, but not a call to an
        // unknown function. The volatile read makes this one unknown.
        let body = (&raw const body).read_volatile();
        register::write(register::DEFAULT);
        body();
        register::write(saved);
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
pub(super) mod register {
    use std::arch::asm;

    /// The six low bits only record past exceptions.
    pub const MODE_BITS: u32 = !0x3f;
    pub const DEFAULT: u32 = 0x1f80;

    #[inline]
    pub fn read() -> u32 {
        let mut value = 0;
        // SAFETY: this stores four bytes to `value`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack, preserves_flags)) };
        value
    }

    /// # Safety
    ///
    /// No reserved bit is set.
    pub unsafe fn write(value: u32) {
        // SAFETY: this loads four bytes from `value`, which the caller vouches for.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const value, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
pub(super) mod register {
    use std::arch::asm;

    pub const MODE_BITS: u64 = !0;
    pub const DEFAULT: u64 = 0;

    #[inline]
    pub fn read() -> u64 {
        let value;
        // SAFETY: reading FPCR has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nomem, nostack, preserves_flags)) };
        value
    }

    /// # Safety
    ///
    /// No reserved bit is set.
    pub unsafe fn write(value: u64) {
        // SAFETY: the caller vouches for the value.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("allfold can control the floating-point mode only on x86-64 and aarch64");
