package config

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/knadh/koanf/providers/confmap"
	"github.com/knadh/koanf/v2"
	"github.com/spf13/pflag"

	"github.com/postern-project/postern/host/textfile"
)

// DefaultFile is read, with its drop-ins, unless --config names another.
const DefaultFile = "/etc/postern/config.yaml"

// Load merges the files, the environment and the parsed flags, which AddFlags
// defined. Its error has one line for each fault.
func Load(flags *pflag.FlagSet, role Role) (*Config, error) {
	return newSource(flags, os.Environ(), DefaultFile).load(role)
}

// Parse is Load for a command line alone. It reads no variable, and no file
// but one that --config names.
func Parse(role Role, args ...string) (*Config, error) {
	flags := pflag.NewFlagSet(string(role), pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	AddFlags(flags, role)
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	return newSource(flags, nil, "").load(role)
}

// Check is Load for files that may be meant for another host, so a token file
// that cannot be opened is only a warning. An empty role is guessed from the keys.
func Check(flags *pflag.FlagSet, role Role) (*Config, error) {
	s := newSource(flags, os.Environ(), DefaultFile)
	s.elsewhere = true
	return s.load(role)
}

// source is all that a load starts from. It is kept for reloads.
type source struct {
	file      string
	named     bool // the user chose the file, so it must exist
	environ   []string
	flags     tree
	elsewhere bool
}

func newSource(flags *pflag.FlagSet, environ []string, defaultFile string) source {
	s := source{file: defaultFile, flags: flagLayer(flags)}
	for _, entry := range environ {
		if path, ok := strings.CutPrefix(entry, configVariable+"="); ok {
			if path != "" {
				s.file, s.named = path, true
			}
		} else if strings.HasPrefix(entry, envPrefix) {
			s.environ = append(s.environ, entry)
		}
	}
	if flag := flags.Lookup(configFlag); flag != nil && flag.Value.String() != "" {
		s.file, s.named = flag.Value.String(), true
	}
	return s
}

func (s source) load(role Role) (*Config, error) {
	c := &Config{Role: role, source: s, given: map[string]setting{}}
	merged, err := c.merge()
	if err != nil {
		return nil, err
	}
	if role == "" {
		c.Role = guessRole(merged)
	}
	if err := c.decode(merged); err != nil {
		return nil, err
	}
	if err := c.fillDefaults(); err != nil {
		return nil, err
	}
	if c.Role == RoleClient {
		return c, nil
	}
	if err := joinFaults(append(c.validate(), c.readTokens()...)); err != nil {
		return nil, err
	}
	return c, nil
}

// merge lays the files, the variables and the flags over one another.
func (c *Config) merge() (tree, error) {
	var err error
	if c.files, err = findFiles(c.source.file, c.source.named); err != nil {
		return nil, err
	}
	// A module's name may hold a dot, but no slash.
	merged := koanf.New("/")
	var parser textfile.YAMLParser
	for _, path := range c.files {
		layer, err := readFile(&parser, path)
		if err != nil {
			return nil, err
		}
		if err := overlay(merged, layer); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(overlay(merged, c.variableLayer()), overlay(merged, c.source.flags)); err != nil {
		return nil, err
	}
	return merged.Raw(), nil
}

func overlay(merged *koanf.Koanf, layer tree) error {
	replacing, appending := tree{}, map[string]setting{}
	for name, leaf := range layer {
		if base, ok := strings.CutSuffix(name, "+"); ok {
			appending[base], _ = leaf.(setting)
		} else {
			replacing[name] = leaf
		}
	}
	if err := merged.Load(confmap.Provider(replacing, ""), nil); err != nil {
		return err
	}
	for name, more := range appending {
		before, _ := merged.Get(name).(setting)
		if err := merged.Set(name, setting{slices.Concat(before.Values, more.Values), more.At}); err != nil {
			return err
		}
	}
	return nil
}

// guessRole takes for an agent's whatever joins a server and has no server's key.
func guessRole(merged tree) Role {
	for name := range merged {
		if k, ours := keyByName[name]; ours && !k.forAgent || lacking[name].serverOnly {
			return RoleServer
		}
	}
	if server, _ := merged["server"].(setting); len(server.Values) > 0 {
		return RoleAgent
	}
	return RoleServer
}

func (c *Config) decode(merged tree) error {
	var faults []error
	for _, k := range keys {
		given, _ := merged[k.name].(setting)
		switch {
		case !k.appliesTo(c.Role):
			if _, ok := merged[k.name]; ok {
				c.warnf("%s is ignored: only a server uses it", given.At.about(k.name))
			}
		case k.name == policiesKey:
			block, _ := merged[policiesKey].(tree)
			var err error
			c.Policies, err = decodePolicies(block)
			faults = append(faults, err)
		default:
			faults = append(faults, c.set(k, given))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(merged)) {
		if _, ok := lacking[name]; ok && c.Role != RoleClient {
			given, _ := merged[name].(setting)
			faults = append(faults, c.noteLacking(name, given))
		}
	}
	return joinFaults(faults)
}

func (c *Config) warnf(format string, args ...any) {
	c.Warnings = append(c.Warnings, fmt.Sprintf(format, args...))
}

// joinFaults keeps a wrong file altogether from filling the terminal.
func joinFaults(faults []error) error {
	const most = 10
	faults = slices.DeleteFunc(faults, func(err error) bool { return err == nil })
	if len(faults) > most {
		faults = append(faults[:most], fmt.Errorf("and %d more", len(faults)-most))
	}
	return errors.Join(faults...)
}
