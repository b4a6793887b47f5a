//! Whether the host has any filter that could drop or rewrite a probe. If not, no probes are sent.

use std::fs;
use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, PoisonError};

use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, GenAttribute, GenMessage, NfTablesMessage, RuleMessage,
};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner};

use usnet_devices::host::{Router, sysctl};
use usnet_packet::host::RouteQuery;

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

/// What the supervisor knows of the switched interfaces.
#[derive(Clone, Default)]
pub(crate) struct FilterInputs {
    /// Whether another program has a tc ingress hook on one of the NICs.
    pub(crate) has_foreign_hooks: bool,
    /// The names of the devices on which the wire's packets arrive.
    pub(crate) devices: Vec<String>,
}

pub(super) struct Filters {
    inputs: Arc<Mutex<FilterInputs>>,
    router: Router,
    /// The last nftables generation that was read, and whether it has rules.
    nftables: Option<(Vec<GenAttribute>, bool)>,
}

impl Filters {
    pub(super) fn new(inputs: Arc<Mutex<FilterInputs>>) -> io::Result<Self> {
        Ok(Self {
            inputs,
            router: Router::open()?,
            nftables: None,
        })
    }

    /// Whether the host has any filter. Also true if the ruleset cannot be read.
    pub(super) fn exist(&mut self) -> bool {
        let inputs = (self.inputs.lock().unwrap_or_else(PoisonError::into_inner)).clone();
        let ignores_pings = ["ipv4/icmp_echo_ignore_all", "ipv6/icmp/echo_ignore_all"];
        inputs.has_foreign_hooks
            || false_if_unsupported(self.has_nftables_rules()).unwrap_or(true)
            || has_legacy_tables()
            || ignores_pings.iter().any(|name| sysctl(name) == Some([1]))
            || self.filters_sources(&inputs.devices)
    }

    /// Whether `rp_filter` could drop a packet. In loose mode it cannot if there is a default route.
    fn filters_sources(&mut self, devices: &[String]) -> bool {
        /// It is in no other route (RFC 7600).
        const DUMMY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);
        let mode = |name: &str| sysctl(&format!("ipv4/conf/{name}/rp_filter")).unwrap_or([0_u8]);
        let all = mode("all");
        let modes = Vec::from_iter(devices.iter().map(|name| mode(name).max(all)));
        let mut has_default_route = || self.router.route(&RouteQuery::to(DUMMY.into())).is_ok();
        modes.contains(&[1]) || (modes.contains(&[2]) && !has_default_route())
    }

    fn has_nftables_rules(&mut self) -> io::Result<bool> {
        let generation = nftables_generation()?;
        let known = self.nftables.take().filter(|known| known.0 == generation);
        let has_rules = known.map_or_else(has_nftables_rules, |known| Ok(known.1))?;
        self.nftables = Some((generation, has_rules));
        Ok(has_rules)
    }
}
