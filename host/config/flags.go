package config

import (
	"cmp"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

const configFlag = "config"

// ignoredByAgents are the server's keys that agents have always taken as flags, with a warning. Scripts may rely on that.
var ignoredByAgents = []string{
	"advertise-port", "disable-cloud-controller", "embedded-registry", "etcd-s3-config-secret", "flannel-external-ip", "secrets-encryption",
	"secrets-encryption-provider", "service-node-port-range", "supervisor-metrics", "system-default-registry", "write-kubeconfig-group",
}

// AddFlags defines --config and a flag for each key of the role. A client gets
// only --config and --data-dir; AddKeyFlag gives it more.
func AddFlags(flags *pflag.FlagSet, role Role) {
	flags.StringP(configFlag, "c", "", "Config `file`; the drop-ins in FILE.d are read after it (default "+DefaultFile+")")
	if role == RoleClient {
		AddKeyFlag(flags, "data-dir", "data-dir")
		return
	}
	for _, k := range keys {
		if k.name != policiesKey && k.appliesTo(role) {
			addFlag(flags, k, k.name, k.short)
		} else if slices.Contains(ignoredByAgents, k.name) {
			addFlag(flags, k, k.name, "").Hidden = true
		}
	}
	for name, lack := range lacking {
		flag := flags.VarPF(&flagValue{key: name, list: true}, name, lack.short, "")
		flag.Hidden = true
		if lack.isBool {
			flag.NoOptDefVal = "true"
		}
	}
}

// AddKeyFlag defines a flag, under any name, that sets the key. It panics if
// there is no such key.
func AddKeyFlag(flags *pflag.FlagSet, name, key string) *pflag.Flag {
	k := keyByName[key]
	if k == nil {
		panic("config: no key " + key)
	}
	if name == key && flags.ShorthandLookup(k.short) == nil {
		return addFlag(flags, k, name, k.short)
	}
	return addFlag(flags, k, name, "")
}

func addFlag(flags *pflag.FlagSet, k *key, name, short string) *pflag.Flag {
	usage := k.help
	if k.oneOf != nil {
		usage += " [" + strings.Join(k.oneOf, "|") + "]"
	}
	if fallback := cmp.Or(k.fallback, k.shown); fallback != "" {
		usage += " (default " + fallback + ")"
	}
	flag := flags.VarPF(&flagValue{key: k.name, list: k.isList(), typeName: k.typeName()}, name, short, usage)
	if k.isBool() {
		flag.NoOptDefVal = "true"
	}
	return flag
}

// Choices returns the values that a flag takes, or nil if they are no closed set.
// Those of --disable leave out the names of manifests.
func Choices(flag *pflag.Flag) []string {
	switch v, ok := flag.Value.(*flagValue); {
	case !ok || keyByName[v.key] == nil:
		return nil
	case v.key == "disable":
		return components
	default:
		return keyByName[v.key].oneOf
	}
}

// flagValue keeps what was typed, so that every layer goes through one parser.
type flagValue struct {
	key, typeName string
	list          bool
	texts         []string
}

func (v *flagValue) Set(text string) error {
	if !v.list {
		v.texts = nil
	}
	v.texts = append(v.texts, text)
	return nil
}

func (v *flagValue) String() string { return strings.Join(v.texts, ",") }

func (v *flagValue) Type() string { return v.typeName }

func flagLayer(flags *pflag.FlagSet) tree {
	layer := tree{}
	flags.VisitAll(func(flag *pflag.Flag) {
		if v, ok := flag.Value.(*flagValue); ok && flag.Changed {
			layer[v.key] = newSetting(origin{Layer: layerFlag, Name: "--" + flag.Name}, v.texts...)
		}
	})
	return layer
}

func newSetting(at origin, texts ...string) setting {
	s := setting{At: at}
	for _, text := range texts {
		s.add(text, at)
	}
	return s
}

func (s *setting) add(text string, at origin) {
	// One value past the limit is enough to refuse the list.
	if text = strings.TrimSpace(text); text != "" && len(s.Values) <= maxListSize {
		s.Values = append(s.Values, value{text, at})
	}
}
