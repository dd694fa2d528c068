//! Settings of the two allocators: mimalloc for Rust, and the C library's for AWS-LC.

use std::sync::Mutex;

use mimalloc::sys::mi_option_arena_purge_min_size;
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

/// Gives this thread's free pages back to the system. Returns `false` while another thread does so, since mimalloc would
/// then skip the purge.
#[must_use]
pub fn release_unused() -> bool {
    static RELEASING: Mutex<()> = Mutex::new(());
    let Ok(_releasing) = RELEASING.try_lock() else { return false };
    // mimalloc normally purges only whole huge pages, so one live block keeps 2 MiB. The unit is KiB.
    let usual = mimalloc::option_get(mi_option_arena_purge_min_size);
    mimalloc::option_set(mi_option_arena_purge_min_size, 64);
    mimalloc::collect(true);
    mimalloc::option_set(mi_option_arena_purge_min_size, usual);
    // SAFETY: this only releases memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
    true
}
