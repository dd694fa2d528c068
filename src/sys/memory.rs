//! Settings of the two allocators: mimalloc for Rust, and the C library's for AWS-LC.

use rustix::process::{Resource, getrlimit};

/// Under `ulimit -v`, keeps the allocators from reserving the address space that threads and buffers need.
pub fn fit_address_space_limit() {
    if getrlimit(Resource::As).current.is_some() {
        // The unit is KiB, and the default is a GiB.
        mimalloc::option_set(mimalloc::sys::mi_option_arena_reserve, 32 << 10);
        // SAFETY: this only changes a setting. glibc would reserve 64 MiB for each thread.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1)
        };
    }
}

/// Gives this thread's free pages back to the system.
pub fn release_unused() {
    mimalloc::collect(true);
    // SAFETY: this only releases memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
