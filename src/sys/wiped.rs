//! Wipes secrets whose type cannot do so itself. It assumes that the secret is stored inline, not behind a pointer.

use std::alloc::{Layout, dealloc};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

/// A box whose memory is zeroed before it is freed. Whatever the value points to is not.
pub struct Wiped<T: ?Sized>(ManuallyDrop<Box<T>>);

impl<T: ?Sized> Wiped<T> {
    pub fn new(secret: Box<T>) -> Self {
        Self(ManuallyDrop::new(secret))
    }
}

impl<T: ?Sized> Deref for Wiped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: ?Sized> DerefMut for Wiped<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: ?Sized> Drop for Wiped<T> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let secret = Box::into_raw(unsafe { ManuallyDrop::take(&mut self.0) });
        // SAFETY: the box was the value's only owner, and nothing reads it after this.
        let layout = unsafe { destroy(secret) };
        if layout.size() > 0 {
            // SAFETY: a box that is not empty comes from the global allocator, with its value's layout.
            unsafe { dealloc(secret.cast(), layout) };
        }
    }
}

/// # Safety
/// `value` must be live, and never used as a `T` again.
unsafe fn destroy<T: ?Sized>(value: *mut T) -> Layout {
    // SAFETY: the caller gives the value up, and its memory stays allocated.
    unsafe {
        let layout = Layout::for_value(&*value);
        let start = value.cast::<u8>();
        value.drop_in_place();
        start.write_bytes(0, layout.size());
        // Without this, the compiler would remove a write that nothing reads.
        zeroize::optimization_barrier(std::slice::from_raw_parts(start, layout.size()));
        layout
    }
}

#[cfg(test)]
mod tests {
    use std::any::Any;
    use std::mem::MaybeUninit;
    use std::rc::Rc;

    use super::*;

    #[test]
    fn only_zeros_are_left() {
        let mut secret = MaybeUninit::new([0xa5_u8; 600]);
        // SAFETY: the array is live, and any bytes are a valid one.
        let left = unsafe {
            destroy::<dyn Any>(secret.as_mut_ptr());
            secret.assume_init()
        };
        assert_eq!(left, [0; 600]);
    }

    #[test]
    fn the_value_is_dropped_once() {
        let witness = Rc::new(());
        let wiped = Wiped::<dyn Any>::new(Box::new(witness.clone()));
        assert_eq!(Rc::strong_count(&witness), 2);
        drop((wiped, Wiped::<dyn Any>::new(Box::new(()))));
        assert_eq!(Rc::strong_count(&witness), 1);
    }
}
