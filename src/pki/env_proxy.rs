//! Chooses the proxy for a request to a CA from the environment: `https_proxy`, `http_proxy` and `no_proxy`.

use std::net::IpAddr;

use ::http::Uri;
use ::http::uri::Scheme;
use anyhow::{Context, Result};
use ipnet::IpNet;
use ureq::Proxy;

/// Returns `None` if the request goes directly. `variable` looks a name up in the environment.
pub fn for_uri(uri: &Uri, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    let either_case = |name: &str| {
        let mut names = [name.to_ascii_lowercase(), name.to_owned()].into_iter();
        names.find_map(|name| variable(&name).filter(|value| !value.trim().is_empty()).map(|value| (name, value)))
    };
    let is_tls = uri.scheme() == Some(&Scheme::HTTPS);
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase();
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    // Plain HTTP to a loopback address is safe only as long as it stays on this host.
    if (is_loopback && !is_tls) || either_case("NO_PROXY").is_some_and(|(_, list)| is_listed(&host, &list)) {
        return Ok(None);
    }
    let Some((name, value)) = either_case(if is_tls { "HTTPS_PROXY" } else { "HTTP_PROXY" }) else { return Ok(None) };
    let value = value.trim();
    let url = if value.contains("://") { value.to_owned() } else { format!("http://{value}") };
    let proxy = Proxy::new(&url)
        .ok()
        .filter(|proxy| matches!(proxy.protocol(), ureq::ProxyProtocol::Http) && !proxy.host().is_empty());
    // The value may hold a password, so the message leaves it out.
    proxy.map(Some).with_context(|| format!("{name} names no HTTP proxy: set it to http://HOST:PORT, or unset it"))
}

/// An entry is `*`, an address, a network, or a name that also stands for its subdomains.
fn is_listed(host: &str, list: &str) -> bool {
    let address = host.parse::<IpAddr>();
    list.split([',', ' ']).filter(|entry| !entry.is_empty()).any(|entry| match address {
        _ if entry == "*" => true,
        Ok(address) => {
            entry.trim_matches(['[', ']']).parse() == Ok(address)
                || entry.parse().is_ok_and(|network: IpNet| network.contains(&address))
        }
        Err(_) => {
            let domain = entry.trim_start_matches('*').trim_matches('.').to_ascii_lowercase();
            host.strip_suffix(&domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn choose(url: &str, variables: &[(&str, &str)]) -> Result<Option<String>> {
        let variable = |name: &str| variables.iter().find(|(own, _)| *own == name).map(|(_, value)| (*value).into());
        Ok(for_uri(&url.parse()?, variable)?.map(|proxy| format!("{}:{}", proxy.host(), proxy.port())))
    }

    #[test]
    fn the_scheme_chooses_the_variable_and_lower_case_wins() {
        let variables =
            [("HTTPS_PROXY", "a:1"), ("https_proxy", "http://u:p@b:2/"), ("http_proxy", ""), ("HTTP_PROXY", "c:3")];
        assert_eq!(choose("https://ca.test/", &variables).unwrap().unwrap(), "b:2");
        assert_eq!(choose("http://ca.test/", &variables).unwrap().unwrap(), "c:3");
        assert_eq!(choose("http://ca.test/", &variables[..2]).unwrap(), None);
        assert_eq!(choose("http://[::1]:80/", &variables).unwrap(), None);
    }

    #[test]
    fn no_proxy_takes_domains_addresses_and_networks() {
        for (host, list, is_direct) in [
            ("ca.test", "other, CA.test", true),
            ("a.ca.test", "ca.test", true),
            ("a.ca.test", ".ca.test", true),
            ("myca.test", "ca.test,,.", false),
            ("10.1.2.3", "10.0.0.0/8", true),
            ("10.1.2.3", "2.3", false),
            ("[fd00::1]", "fd00::1", true),
            ("ca.test", "*", true),
        ] {
            let proxy = choose(&format!("https://{host}/"), &[("HTTPS_PROXY", "p:1"), ("NO_PROXY", list)]).unwrap();
            assert_eq!(proxy.is_none(), is_direct, "{host} in {list}");
        }
    }

    #[test]
    fn an_unusable_proxy_is_an_error_that_hides_the_password() {
        for value in ["socks5://u:secret@p:1", "https://u:secret@p:1", "http://u:secret@", "u:secret@p q"] {
            let error = choose("https://ca.test/", &[("HTTPS_PROXY", value)]).unwrap_err();
            assert_eq!(
                format!("{error:#}"),
                "HTTPS_PROXY names no HTTP proxy: set it to http://HOST:PORT, or unset it"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::sys::testing::seeded(512))]

        #[test]
        fn a_set_proxy_is_never_silently_bypassed(value in "[ab1:/@%\\[\\]é.]{1,12}", list in "[xy1:/, .é]{0,12}") {
            let proxy = choose("https://ca.test/", &[("https_proxy", &value), ("no_proxy", &list)]);
            prop_assert!(!matches!(proxy, Ok(None)));
        }
    }
}
