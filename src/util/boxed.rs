//! Boxes a large future without copying it.

use std::pin::Pin;

/// `Box::pin` gets its value before it allocates, and so copies kilobytes. This lets the compiler build it in place.
#[inline(always)]
pub fn boxed<F>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}
