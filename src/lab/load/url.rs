//! The address of what is requested.

use std::str::FromStr;

use super::Size;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    pub secure: bool,
    /// A name or an address, without brackets.
    pub host: String,
    pub port: u16,
    authority: String,
    path: String,
}

impl Url {
    /// Stands in a path for the size of the reply, in bytes.
    const SIZE: &str = "{size}";

    pub fn needs_size(&self) -> bool {
        self.path.contains(Self::SIZE)
    }

    pub(super) fn request(&self, size: Option<Size>, keep_alive: bool) -> Vec<u8> {
        let path = self.path.replace(Self::SIZE, &size.map_or(0, |size| size.0).to_string());
        let close = if keep_alive { "" } else { "Connection: close\r\n" };
        format!("GET {path} HTTP/1.1\r\nHost: {}\r\n{close}\r\n", self.authority).into_bytes()
    }
}

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = |why: &str| format!("{why}: write it like https://localhost:8443/path");
        if !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(wrong("spaces and other special characters must be percent-encoded"));
        }
        let (secure, rest) = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (true, rest),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (false, rest),
            _ => return Err(wrong("the URL must start with https:// or http://")),
        };
        let rest = rest.split_once('#').map_or(rest, |(before, _)| before);
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => (host, port.parse().ok().filter(|port| *port != 0)),
            _ => (authority, Some(if secure { 443 } else { 80 })),
        };
        let port = port.ok_or_else(|| wrong("the port must be from 1 to 65535"))?;
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = bracketed.or(Some(host).filter(|host| !host.contains(':')));
        let host = host.filter(|host| !host.is_empty() && !host.contains(['@', '[', ']']));
        let host = host.ok_or_else(|| wrong("the URL needs a host, and takes no user name"))?.to_owned();
        let path = if path.starts_with('/') { path.to_owned() } else { format!("/{path}") };
        Ok(Self { secure, host, port, authority: authority.to_owned(), path })
    }
}

#[cfg(test)]
mod tests {
    use super::{Size, Url};

    #[test]
    fn parts_and_defaults() {
        let url: Url = "https://[::1]:8443/{size}?a#b".parse().unwrap();
        assert_eq!((url.secure, url.host.as_str(), url.port), (true, "::1", 8443));
        assert_eq!(url.request(Some(Size(5)), true), b"GET /5?a HTTP/1.1\r\nHost: [::1]:8443\r\n\r\n");
        assert_eq!("http://[::1]".parse::<Url>().unwrap().port, 80);
        for wrong in ["localhost", "ftp://a", "https://", "https://a:0", "https://u@a/", "https://::1/"] {
            assert!(wrong.parse::<Url>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn no_url_adds_a_line_to_the_request() {
        let mut random = fastrand::Rng::with_seed(1);
        let letters: Vec<char> = "a1:/[]?#é \n".chars().collect();
        for _ in 0..5000 {
            let tail: String = (0..random.usize(..8)).filter_map(|_| random.choice(&letters)).collect();
            if let Ok(url) = format!("https://{tail}").parse::<Url>() {
                assert_eq!(url.request(None, true).iter().filter(|byte| **byte == b'\n').count(), 3);
            }
        }
    }
}
