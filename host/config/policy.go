package config

import (
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

// Policy holds the options of one custom module, with defaults filled in.
type Policy struct {
	Mode        PolicyMode
	OnFailure   OnFailure
	Timeout     time.Duration
	MemoryLimit int64           // bytes
	SHA256      string          // lower-case hex; empty means not pinned
	Settings    json.RawMessage // a JSON object with sorted keys; nil if there are none
	Source      PolicySource    // empty means the module's file
	Existing    Existing
}

// Existing says what becomes of open connections when a module changes.
type Existing string

// ExistingKeep leaves them alone; ExistingClose closes those that the module now denies.
const (
	ExistingKeep  Existing = "keep"
	ExistingClose Existing = "close"
)

// PolicyMode says whether a module's answers are acted on.
type PolicyMode string

// A monitored module is evaluated, logged and counted, but changes no route.
const (
	PolicyEnforce PolicyMode = "enforce"
	PolicyMonitor PolicyMode = "monitor"
)

// OnFailure says what becomes of a connection when its module fails.
type OnFailure string

// FailDeny refuses the connection; FailPass asks the next module.
const (
	FailDeny OnFailure = "deny"
	FailPass OnFailure = "pass"
)

const (
	// A CONNECT is answered within eight seconds, dial included.
	maxPolicyTimeout = 5 * time.Second
	minPolicyMemory  = 64 << 10 // one WASM page
	maxPolicyMemory  = 4 << 30  // all that 32-bit WASM can address
)

var policyOptions = []string{"mode", "on-failure", "timeout", "memory-limit", "sha256", "settings", "source", "existing"}

// DefaultPolicy returns the options of a module that policies does not list.
func DefaultPolicy() Policy {
	return Policy{Mode: PolicyEnforce, OnFailure: FailDeny, Timeout: 100 * time.Millisecond, MemoryLimit: 64 << 20, Existing: ExistingKeep}
}

// readPolicies returns the policies key as a tree of module name, then option,
// so that a later file overrides single options.
func readPolicies(file string, node *yaml.Node) (tree, error) {
	modules, err := entries(file, node, "policies: expected module names, each with its options indented below it")
	if err != nil {
		return nil, err
	}
	block := tree{}
	for _, module := range modules {
		if name, ok := strings.CutSuffix(module.name, ".wasm"); ok {
			return nil, module.at.errorf("policies: a module's name has no .wasm; write %s", quote(name))
		}
		if err := checkFileName(module.name); err != nil {
			return nil, module.at.errorf("policies: %w", err)
		}
		path := "policies." + module.name
		options, err := entries(file, module.value, path+": expected options such as mode: enforce")
		if err != nil {
			return nil, err
		}
		given := tree{}
		for _, option := range options {
			text, err := policyOptionText(file, option)
			if err != nil {
				return nil, option.at.errorf("%s: %w", path, err)
			}
			given[option.name] = value{text, option.at}
		}
		block[module.name] = given
	}
	return block, nil
}

func policyOptionText(file string, option entry) (string, error) {
	if near, _ := Nearest(option.name, policyOptions); near != option.name {
		return "", fmt.Errorf("unknown option %s; did you mean %q?", quote(option.name), near)
	}
	switch {
	case isNull(option.value):
		return "", nil
	case option.name == "settings":
		if option.value.Kind != yaml.MappingNode {
			return "", errors.New("settings: expected key: value pairs")
		}
		text, err := ToJSON(file, option.value)
		return string(text), err
	case option.value.Kind != yaml.ScalarNode:
		return "", fmt.Errorf("%s takes a single value", option.name)
	}
	return strings.TrimSpace(option.value.Value), nil
}

func decodePolicies(block tree) (map[string]Policy, error) {
	policies := make(map[string]Policy, len(block))
	for _, name := range slices.Sorted(maps.Keys(block)) {
		policy := DefaultPolicy()
		given, _ := block[name].(tree)
		for _, key := range policyOptions {
			if option, _ := given[key].(value); option.Text != "" {
				if err := policy.Set(key, option.Text); err != nil {
					return nil, option.At.errorf("policies.%s.%s: %w", name, key, err)
				}
			}
		}
		policies[name] = policy
	}
	return policies, nil
}

// Set gives an option the value that a config file spells as text; settings are a JSON object.
func (p *Policy) Set(option, text string) (err error) {
	switch option {
	case "mode":
		p.Mode = PolicyMode(strings.ToLower(text))
		return checkOneOf(string(p.Mode), []string{string(PolicyEnforce), string(PolicyMonitor)})
	case "on-failure":
		p.OnFailure = OnFailure(strings.ToLower(text))
		return checkOneOf(string(p.OnFailure), []string{string(FailDeny), string(FailPass)})
	case "timeout":
		if p.Timeout, err = parseDuration(text); err == nil && p.Timeout > maxPolicyTimeout {
			return fmt.Errorf("%s is above the limit of %s", text, maxPolicyTimeout)
		}
	case "memory-limit":
		if p.MemoryLimit, err = ParseSize(text); err == nil && (p.MemoryLimit < minPolicyMemory || p.MemoryLimit > maxPolicyMemory) {
			return fmt.Errorf("%s is not between 64Ki and 4Gi", text)
		}
	case "sha256":
		p.SHA256 = strings.TrimPrefix(strings.ToLower(text), "sha256:")
		if sum, err := hex.DecodeString(p.SHA256); err != nil || len(sum) != 32 {
			return fmt.Errorf("%s is not 64 hex digits; postern policy inspect prints a module's hash", quote(text))
		}
	case "settings":
		p.Settings = json.RawMessage(text)
	case "source":
		p.Source, err = ParsePolicySource(text)
	case "existing":
		p.Existing = Existing(strings.ToLower(text))
		return checkOneOf(string(p.Existing), []string{string(ExistingKeep), string(ExistingClose)})
	}
	return err
}

var sizeUnits = map[string]int64{
	"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30,
}

// ParseSize reads a count of bytes such as 65536, 64Mi or 64MiB.
func ParseSize(text string) (int64, error) {
	unit := strings.TrimLeft(text, "0123456789")
	count, err := strconv.ParseInt(strings.TrimSuffix(text, unit), 10, 64)
	scale, known := sizeUnits[strings.TrimSuffix(strings.TrimSpace(unit), "B")]
	if err != nil || !known || count > (1<<62)/scale {
		return 0, fmt.Errorf("%s is not a size such as 64Mi", quote(text))
	}
	return count * scale, nil
}
