//! What a route asks of a request's path.

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PathRule {
    Exact(String),
    /// This is the text after the `*` of a pattern such as `*.map`.
    Suffix(String),
    /// This matches whole segments, and a segment `*` stands for any one.
    Prefix(String),
}

impl PathRule {
    /// Reads an entry of `paths`.
    pub fn of(pattern: &str) -> Self {
        pattern.strip_prefix('*').map_or_else(|| Self::Prefix(pattern.into()), |suffix| Self::Suffix(suffix.into()))
    }

    pub fn text(&self) -> &str {
        let (Self::Exact(text) | Self::Suffix(text) | Self::Prefix(text)) = self;
        text
    }

    pub fn with_text(&self, text: String) -> Self {
        match self {
            Self::Exact(_) => Self::Exact(text),
            Self::Suffix(_) => Self::Suffix(text),
            Self::Prefix(_) => Self::Prefix(text),
        }
    }

    /// `path` has its escapes decoded.
    pub fn matches(&self, path: &[u8]) -> bool {
        match self {
            Self::Exact(exact) => path == exact.as_bytes(),
            Self::Suffix(suffix) => path.ends_with(suffix.as_bytes()),
            Self::Prefix(prefix) => {
                let mut segments = path.split(|&byte| byte == b'/');
                prefix.split('/').enumerate().all(|(index, wanted)| {
                    segments.next().is_some_and(|segment| match wanted {
                        "" if index > 0 => true,
                        "*" => !segment.is_empty(),
                        _ => segment == wanted.as_bytes(),
                    })
                })
            }
        }
    }

    /// How many segments of a path it stands for.
    pub fn segments(&self) -> usize {
        if let Self::Suffix(_) = self { 0 } else { self.text().split('/').filter(|it| !it.is_empty()).count() }
    }

    /// Of two rules that match, the greater is the more exact: an exact path, then the longest suffix, then the longest
    /// prefix, and of those the one with the fewest `*`.
    pub fn rank(&self) -> (u8, usize, usize) {
        match self {
            Self::Exact(_) => (2, 0, 0),
            Self::Suffix(suffix) => (1, suffix.len(), 0),
            Self::Prefix(prefix) => {
                let length = 2 * self.segments() + usize::from(prefix.ends_with('/'));
                (0, length, length - prefix.matches('*').count())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::sys::testing::seeded(2000))]

        #[test]
        fn a_prefix_matches_whole_segments(prefix in "(/[ab]{1,2}){1,3}/?", path in "(/[ab]{0,2}){1,4}") {
            let expected = path.strip_prefix(&prefix).is_some_and(|rest| prefix.ends_with('/') || !rest.starts_with(['a', 'b']));
            prop_assert_eq!(PathRule::of(&prefix).matches(path.as_bytes()), expected);
            let starred = prefix.replacen(prefix.split('/').nth(1).unwrap(), "*", 1);
            prop_assert!(!expected || PathRule::of(&starred).matches(path.as_bytes()));
        }
    }
}
