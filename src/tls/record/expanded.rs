//! Keeps the expanded form of the keys that a thread has used lately.
//!
//! Two expanded keys would be a third of an idle connection's memory, and expanding them for each message costs a
//! twentieth of a small request.

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::aead::AeadKey;

const SLOTS: usize = 512;

thread_local! {
    static RECENT: RefCell<[Option<(u64, AeadKey)>; SLOTS]> = const { RefCell::new([const { None }; SLOTS]) };
}

/// This stands for one key, so it must be replaced when the key changes. Dropping it wipes this thread's expanded form.
pub struct ExpandedKey {
    /// No other key of the process ever has this number.
    number: u64,
}

impl Default for ExpandedKey {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { number: NEXT.fetch_add(1, Relaxed) }
    }
}

impl ExpandedKey {
    /// Lends the key to `work`. `expand` makes it, unless it is still there.
    pub fn with<T>(&self, expand: impl FnOnce() -> Option<AeadKey>, work: impl FnOnce(&AeadKey) -> T) -> Option<T> {
        RECENT.with_borrow_mut(|recent| match &mut recent[self.number as usize % SLOTS] {
            Some((number, key)) if *number == self.number => Some(work(key)),
            slot => Some(work(&slot.insert((self.number, expand()?)).1)),
        })
    }
}

impl Drop for ExpandedKey {
    fn drop(&mut self) {
        let _ = RECENT.try_with(|recent| {
            recent.borrow_mut()[self.number as usize % SLOTS].take_if(|(number, _)| *number == self.number);
        });
    }
}

/// Wipes all of this thread's expanded keys. Call it when a key leaves for another thread, which could not do that.
pub fn forget_expanded_keys() {
    RECENT.with_borrow_mut(|recent| recent.fill_with(|| None));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Aead;

    fn is_expanded_anew(key: &ExpandedKey) -> bool {
        let mut is_anew = false;
        key.with(|| AeadKey::new(Aead::Aes128Gcm, &[0; 16]).inspect(|_| is_anew = true), |_| ()).unwrap();
        is_anew
    }

    #[test]
    fn keys_that_share_a_slot_never_get_each_other() {
        let [first, second] = [3, 3 + SLOTS as u64].map(|number| ExpandedKey { number });
        assert_eq!([&first, &first, &second, &first].map(is_expanded_anew), [true, false, true, true]);
        drop(second);
        assert!(!is_expanded_anew(&first));
        drop(first);
        assert!(RECENT.with_borrow(|recent| recent.iter().all(Option::is_none)));
    }
}
