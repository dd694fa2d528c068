//! Reads the features of a network interface, as `ethtool -k` does. It needs no privilege.

use std::io;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};

// These are from linux/ethtool.h.
const GSTRINGS: u32 = 0x1b;
const GSSET_INFO: u32 = 0x37;
const GFEATURES: u32 = 0x3a;
const SS_FEATURES: u32 = 4;
const WORDS_PER_NAME: usize = 8;

pub struct Feature {
    pub name: String,
    /// The feature can be switched on and off.
    pub is_changeable: bool,
    pub is_active: bool,
}

pub fn features(interface: &str) -> io::Result<Vec<Feature>> {
    let socket = Socket::new(Domain::UNIX, Type::DGRAM, None)?;
    let query = |header: &[u32], words: usize| -> io::Result<Vec<u32>> {
        let mut buffer = header.to_vec();
        buffer.resize(header.len() + words, 0);
        let mut request = libc::ifreq {
            ifr_name: [0; libc::IFNAMSIZ],
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: buffer.as_mut_ptr().cast() },
        };
        for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
            *slot = byte as libc::c_char;
        }
        // SAFETY: Each of the three calls below leaves room for all that its command writes. The number of features is
        // fixed when the kernel is built.
        super::checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } as isize)?;
        Ok(buffer.split_off(header.len()))
    };
    // The mask of string sets is a 64-bit number.
    let [first, second] = if cfg!(target_endian = "little") { [1 << SS_FEATURES, 0] } else { [0, 1 << SS_FEATURES] };
    let count = query(&[GSSET_INFO, 0, first, second], 1)?[0];
    let names = query(&[GSTRINGS, SS_FEATURES, count], count as usize * WORDS_PER_NAME)?;
    // A block of 32 features has four words: available, requested, active and never changed.
    let blocks = query(&[GFEATURES, count.div_ceil(32)], count.div_ceil(32) as usize * 4)?;
    let feature = |(index, name): (usize, &[u32])| {
        let name = name.iter().flat_map(|word| word.to_ne_bytes()).take_while(|&byte| byte != 0);
        let bit = |word: usize| (blocks[index / 32 * 4 + word] >> (index % 32)) & 1 == 1;
        Feature { name: name.map(char::from).collect(), is_changeable: bit(0), is_active: bit(2) }
    };
    Ok(names.chunks(WORDS_PER_NAME).enumerate().map(feature).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn loopback_is_known_by_its_features() {
        let features = super::features("lo").unwrap();
        let is_active = |name| features.iter().find(|feature| feature.name == name).unwrap().is_active;
        assert!(is_active("loopback") && !is_active("tls-hw-tx-offload"));
    }
}
