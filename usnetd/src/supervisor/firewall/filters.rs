//! Whether the host has any filter that could drop or rewrite a probe. If not, no probes are sent.

use std::fs;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, GenAttribute, GenMessage, NfTablesMessage, RuleMessage,
};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner};

use crate::supervisor::conntrack::{netfilter, request};

/// A kernel without nftables fails with one of these errors, and has no nftables rules.
fn false_if_unsupported(result: io::Result<bool>) -> io::Result<bool> {
    match result.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::EPROTONOSUPPORT | libc::EINVAL)) => Ok(false),
        _ => result,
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
    let rules = NfTablesMessage::GetRule(RuleMessage { attributes: vec![] });
    let chains = NfTablesMessage::GetChain(ChainMessage { attributes: vec![] });
    Ok(netfilter()?.dump_any(request(rules), |_| true)?
        || netfilter()?.dump_any(request(chains), |it| drops(it.parse()))?)
}

/// Legacy iptables' rules cannot be counted cheaply, so any table that was ever used counts.
fn has_legacy_tables() -> bool {
    let lists = ["/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"];
    lists.iter().any(|path| match fs::read(path) {
        Ok(names) => !names.is_empty(),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    })
}

/// Whether nftables or legacy iptables has any rule.
pub fn has_netfilter_rules() -> io::Result<bool> {
    Ok(has_legacy_tables() || false_if_unsupported(has_nftables_rules())?)
}

/// The ruleset's generation id, which rises with each change.
fn nftables_generation() -> io::Result<Vec<GenAttribute>> {
    let message = NfTablesMessage::GetGen(GenMessage { attributes: vec![] });
    let answer = netfilter()?.request(request(message), 0)?.pop();
    match answer.map(|it| it.inner) {
        Some(NetfilterMessageInner::NfTables(NfTablesMessage::NewGen(it))) => Ok(it.attributes),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

pub(super) struct Filters {
    /// The sysctls under `/proc/sys/net` that make the kernel drop packets when they are 1.
    sysctls: Vec<String>,
    /// Whether another program has a tc ingress hook on one of our NICs.
    foreign_ingress_hooks: Arc<AtomicBool>,
    /// The last nftables generation that was read, and whether it has rules.
    nftables: Option<(Vec<GenAttribute>, bool)>,
}

impl Filters {
    pub(super) fn new(interfaces: &[String], foreign_ingress_hooks: Arc<AtomicBool>) -> Self {
        let names = interfaces.iter().map(String::as_str).chain(["all"]);
        let mut sysctls = Vec::from_iter(names.map(|name| format!("ipv4/conf/{name}/rp_filter")));
        sysctls.push("ipv4/icmp_echo_ignore_all".into());
        sysctls.push("ipv6/icmp/echo_ignore_all".into());
        Self {
            sysctls,
            foreign_ingress_hooks,
            nftables: None,
        }
    }

    /// Whether the host has any filter. Also true if the ruleset cannot be read.
    pub(super) fn exist(&mut self) -> bool {
        let is_on = |name| fs::read(format!("/proc/sys/net/{name}")).is_ok_and(|it| it == b"1\n");
        self.foreign_ingress_hooks.load(Ordering::Relaxed)
            || false_if_unsupported(self.has_nftables_rules()).unwrap_or(true)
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
