//! Whether the host has any filter that could drop or rewrite a probe. If not, no probes are sent.

use std::fs;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, GenAttribute, GenMessage, NfTablesMessage, RuleMessage,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use usnet_sys::netlink::{NETLINK_NETFILTER, Netlink};

fn netfilter() -> io::Result<Netlink> {
    Netlink::open(NETLINK_NETFILTER)
}

fn request(message: NfTablesMessage) -> NetfilterMessage {
    NetfilterMessage::new(
        NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0),
        message,
    )
}

/// Maps the errors of a kernel without nftables to `None`.
fn none_if_unsupported<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::EPROTONOSUPPORT | libc::EINVAL)) => Ok(None),
        _ => result.map(Some),
    }
}

/// Whether nftables has a rule, or a chain with the policy `drop`. This covers `iptables-nft` too.
fn has_nftables_rules() -> io::Result<bool> {
    let drops = |chain: Option<NetfilterMessage>| match chain.map(|it| it.inner) {
        Some(NetfilterMessageInner::NfTables(NfTablesMessage::NewChain(chain))) => {
            (chain.attributes).contains(&ChainAttribute::Policy(libc::NF_DROP as u32))
        }
        _ => true,
    };
    let rules = NfTablesMessage::GetRule(RuleMessage {
        attributes: Vec::new(),
    });
    let chains = NfTablesMessage::GetChain(ChainMessage {
        attributes: Vec::new(),
    });
    Ok(netfilter()?.dump_any(request(rules), |_| true)?
        || netfilter()?.dump_any(request(chains), |it| drops(it.parse()))?)
}

/// Legacy iptables' rules cannot be counted cheaply, so any table counts. One exists from its first use.
fn has_legacy_tables() -> bool {
    ["ip", "ip6"].iter().any(
        |family| match fs::read(format!("/proc/net/{family}_tables_names")) {
            Ok(names) => !names.is_empty(),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        },
    )
}

/// Whether nftables or legacy iptables has any rule.
pub fn has_netfilter_rules() -> io::Result<bool> {
    Ok(has_legacy_tables() || none_if_unsupported(has_nftables_rules())? == Some(true))
}

/// The ruleset's generation id, which rises with each change.
fn nftables_generation() -> io::Result<Vec<GenAttribute>> {
    let message = NfTablesMessage::GetGen(GenMessage {
        attributes: Vec::new(),
    });
    match netfilter()?
        .request(request(message), 0)?
        .pop()
        .map(|it| it.inner)
    {
        Some(NetfilterMessageInner::NfTables(NfTablesMessage::NewGen(it))) => Ok(it.attributes),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

pub(super) struct Filters {
    /// The paths of the sysctls that make the kernel drop packets when they are 1.
    sysctls: Vec<String>,
    /// Whether another program has a tc ingress hook on one of our NICs.
    foreign_ingress_hooks: Arc<AtomicBool>,
    /// The last nftables generation that was read, and whether it has rules.
    nftables: Option<(Vec<GenAttribute>, bool)>,
}

impl Filters {
    pub(super) fn new(interfaces: &[String], foreign_ingress_hooks: Arc<AtomicBool>) -> Self {
        let names = interfaces.iter().map(String::as_str).chain(["all"]);
        let rp_filters = names.map(|name| format!("ipv4/conf/{name}/rp_filter"));
        let pings = ["ipv4/icmp_echo_ignore_all", "ipv6/icmp/echo_ignore_all"].map(String::from);
        Self {
            sysctls: rp_filters
                .chain(pings)
                .map(|name| format!("/proc/sys/net/{name}"))
                .collect(),
            foreign_ingress_hooks,
            nftables: None,
        }
    }

    /// Also true if the ruleset cannot be read.
    pub(super) fn exist(&mut self) -> bool {
        let is_on = |path: &String| fs::read(path).is_ok_and(|value| value == b"1\n");
        self.foreign_ingress_hooks.load(Ordering::Relaxed)
            || none_if_unsupported(self.has_nftables_rules()).map_or(true, |it| it == Some(true))
            || has_legacy_tables()
            || self.sysctls.iter().any(is_on)
    }

    fn has_nftables_rules(&mut self) -> io::Result<bool> {
        let generation = nftables_generation()?;
        let known = self.nftables.take().filter(|known| known.0 == generation);
        let has_rules = known.map_or_else(has_nftables_rules, |known| Ok(known.1))?;
        self.nftables = Some((generation, has_rules));
        Ok(has_rules)
    }
}
