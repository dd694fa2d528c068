//! The value of a rate limit.

use std::str::FromStr;
use std::time::Duration;

use super::forms::Spelled;

/// A count in a period, written as `10/s` or `100/15m`.
#[derive(Clone)]
pub struct Rate {
    pub count: u32,
    pub period: Duration,
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const MAX_PERIOD: Duration = Duration::from_secs(366 * 86_400);
        let rate = text.split_once('/').and_then(|(count, period)| {
            // nginx writes `10r/s`.
            let count =
                count.trim().trim_end_matches('r').parse().ok().filter(|count| (1..=1_000_000_000).contains(count))?;
            let one = if period.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
            let period = humantime::parse_duration(&format!("{one}{}", period.trim())).ok()?;
            (!period.is_zero() && period <= MAX_PERIOD).then_some(Self { count, period })
        });
        rate.ok_or_else(|| format!("{text:?} is not a rate: write it like \"10/s\", \"30/m\" or \"100/15m\""))
    }
}

impl Spelled for Rate {
    fn text(&self) -> String {
        format!("{}/{}", self.count, humantime::format_duration(self.period))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::sys::testing::seeded(1000))]

        #[test]
        fn a_rate_is_refused_or_reads_back_the_same(text in " ?[0-9]{0,11}r?/? ?[0-9]{0,3}(s|m|h|d|x|)") {
            if let Ok(rate) = text.parse::<Rate>() {
                let again: Rate = rate.text().parse().unwrap();
                assert!(rate.count > 0 && (again.count, again.period) == (rate.count, rate.period));
            }
        }
    }
}
