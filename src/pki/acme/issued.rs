//! Checks a certificate that the CA has just issued. Times are in Unix seconds.
//!
//! Clients judge a certificate by their own clocks, and the CA's is closer to those than ours need be. So a wrong clock
//! here costs no certificate.

use super::client::Window;
use super::state::{HOUR, MAX_WAIT, MINUTE};
use crate::pki::certs::Certificate;
use crate::sys::clock::unix_seconds;

/// When a certificate is valid.
#[derive(Clone, Copy)]
pub struct Validity {
    pub start: u64,
    pub end: u64,
}

/// What to do with a new certificate.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// Serve it, and for this many seconds order no other.
    Serve { pause: u64 },
    /// Keep its order and fetch it again in this many seconds, since the one in use serves better until then.
    NotYetValid { wait: u64 },
    /// It has expired by the CA's own clock.
    Expired,
    /// It has expired by our clock, and the CA has not shown its own.
    SeemsExpired,
}

impl Validity {
    pub fn of(certificate: &Certificate) -> Self {
        Self { start: unix_seconds(certificate.not_before), end: unix_seconds(certificate.not_after) }
    }

    pub fn life(self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    /// Returns when to renew if the CA suggests no time.
    pub fn usual_window(self) -> Window {
        Window { start: self.start + self.life() * 19 / 30, end: self.start + self.life() * 2 / 3 }
    }

    fn contains(self, time: u64) -> bool {
        self.start < time + MINUTE && time < self.end
    }
}

pub fn judge(new: Validity, in_use: Option<Validity>, our_time: u64, ca_time: Option<u64>) -> Verdict {
    let agreeing = ca_time.into_iter().chain([our_time]).find(|&time| new.contains(time));
    let now = agreeing.or(ca_time).unwrap_or(our_time);
    if new.end <= now {
        return if ca_time.is_some() { Verdict::Expired } else { Verdict::SeemsExpired };
    }
    if let Some(in_use) = in_use.filter(|in_use| agreeing.is_none() && now < in_use.end) {
        return Verdict::NotYetValid { wait: (new.start.min(in_use.end) - now).min(MAX_WAIT) };
    }
    // A wrong window must not make each new certificate due at once, nor may a clock that is far ahead.
    let pause = ((new.end - now) / 10).clamp(1, 6 * HOUR);
    let is_far_ahead = our_time.saturating_sub(now) > new.life() / 10;
    let until_usual = if is_far_ahead { new.usual_window().start.saturating_sub(now) } else { 0 };
    Verdict::Serve { pause: pause.max(until_usual).min(MAX_WAIT) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_clock_wastes_a_certificate_or_displaces_a_better_one() {
        const DAY: u64 = 24 * HOUR;
        const NOW: u64 = 1000 * DAY;
        let new = Validity { start: NOW, end: NOW + 90 * DAY };
        let old = Some(Validity { start: NOW - 60 * DAY, end: NOW + 30 * DAY });
        let serve = || Verdict::Serve { pause: 6 * HOUR };
        let (behind, ahead) = (NOW - 2 * HOUR, NOW + 365 * DAY);
        for (in_use, our_time, ca_time, expected) in [
            (old, NOW, Some(NOW), serve()),
            (old, NOW, Some(0), serve()),
            (old, behind, Some(NOW), serve()),
            (None, behind, None, serve()),
            (old, behind, None, Verdict::NotYetValid { wait: 2 * HOUR }),
            (old, behind, Some(behind), Verdict::NotYetValid { wait: 2 * HOUR }),
            (old, ahead, Some(NOW), Verdict::Serve { pause: MAX_WAIT }),
            (old, ahead, None, Verdict::SeemsExpired),
            (old, ahead, Some(ahead), Verdict::Expired),
        ] {
            assert_eq!(judge(new, in_use, our_time, ca_time), expected, "{our_time} {ca_time:?}");
        }
    }
}
