//! The compressed forms of one certificate's handshake message.

use std::sync::Arc;

use arc_swap::ArcSwap;

/// Two algorithms, each with and without a staple. Forms with an older staple drop out.
const MAX_FORMS: usize = 4;

#[derive(Default)]
pub struct CompressedForms(ArcSwap<Vec<Arc<Form>>>);

struct Form {
    algorithm: u16,
    message: Vec<u8>,
    compressed: Vec<u8>,
}

impl CompressedForms {
    pub fn get_or_make(
        &self,
        algorithm: u16,
        message: Vec<u8>,
        compress: impl FnOnce(&[u8]) -> Option<Vec<u8>>,
    ) -> Option<Vec<u8>> {
        if let Some(form) = self.0.load().iter().find(|form| form.algorithm == algorithm && form.message == message) {
            return Some(form.compressed.clone());
        }
        let form = Arc::new(Form { algorithm, compressed: compress(&message)?, message });
        self.0.rcu(|forms| [&form].into_iter().chain(forms.iter()).take(MAX_FORMS).cloned().collect::<Vec<_>>());
        Some(form.compressed.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_message_is_compressed_once_and_few_are_kept() {
        let forms = CompressedForms::default();
        let mut calls = 0;
        for (algorithm, message) in [(1, 1), (2, 1), (1, 1), (1, 2), (2, 1), (1, 3), (1, 4)] {
            let compress = |_: &[u8]| {
                calls += 1;
                Some(vec![algorithm, message])
            };
            assert_eq!(forms.get_or_make(algorithm.into(), vec![message], compress), Some(vec![algorithm, message]));
        }
        assert_eq!((calls, forms.0.load().len()), (5, MAX_FORMS));
    }
}
