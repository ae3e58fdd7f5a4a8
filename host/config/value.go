package config

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

const (
	maxValueSize = 16 << 10
	maxListSize  = 1024
)

// set parses what was given for a key, or else its default, into the key's field.
func (c *Config) set(k *key, given setting) error {
	if k.split {
		given.Values = k.splitValues(given.Values)
	}
	values := given.Values
	switch {
	case len(values) > maxListSize:
		return fmt.Errorf("%s: more than the limit of %d values", given.At.about(k.name), maxListSize)
	case len(values) > 1 && !k.isList():
		return fmt.Errorf("%s: takes a single value, not a list", given.At.about(k.name))
	case len(values) > 0:
		c.given[k.name] = given
	case k.fallback != "":
		values = []value{{Text: k.fallback}}
	case k.secret && given.At.Layer == layerFile:
		c.warnf("%s is empty; put quotes around a value that starts with #", given.At.about(k.name))
	}
	field := k.field(c)
	for _, v := range values {
		target := field
		if k.isList() {
			field.Set(reflect.Append(field, reflect.Zero(k.typ.Elem())))
			target = field.Index(field.Len() - 1)
		}
		if err := k.parse(target, v.Text); err != nil {
			return fmt.Errorf("%s: %w", v.At.about(k.name), err)
		}
	}
	return nil
}

func (k *key) splitValues(values []value) []value {
	split := splitCommas
	if k.typ == reflect.TypeFor[[]AllowRule]() {
		split = splitAllowRules
	}
	var all []value
	for _, v := range values {
		for _, text := range split(v.Text) {
			if all = append(all, value{text, v.At}); len(all) > maxListSize {
				return all
			}
		}
	}
	return all
}

func splitCommas(text string) []string {
	var pieces []string
	for piece := range strings.SplitSeq(text, ",") {
		if piece = strings.TrimSpace(piece); piece != "" {
			pieces = append(pieces, piece)
		}
	}
	return pieces
}

func (k *key) parse(target reflect.Value, text string) (err error) {
	switch {
	case len(text) > maxValueSize:
		return fmt.Errorf("longer than the limit of %d bytes", maxValueSize)
	case strings.ContainsFunc(text, unicode.IsControl):
		return errors.New("holds a line break, a tab or another control character; write it on one line")
	}
	switch p := target.Addr().Interface().(type) {
	case *bool:
		*p, err = parseBool(text)
	case *int:
		*p, err = parseCount(text, k.kind == "port")
	case *time.Duration:
		if d, errZero := time.ParseDuration(text); k.kind == "duration-or-0" && errZero == nil && d == 0 {
			*p = 0
		} else {
			*p, err = parseDuration(text)
		}
	case *fs.FileMode:
		*p, err = parseFileMode(text)
	case *netip.Addr:
		*p, err = parseAddr(text)
	case *netip.Prefix:
		*p, err = parsePrefix(text)
	case *AllowRule:
		*p, err = ParseAllowRule(text)
	default:
		if k.oneOf != nil {
			text = strings.ToLower(text)
			err = checkOneOf(text, k.oneOf)
		} else if k.kind != "" {
			text, err = checks[k.kind](text)
		}
		target.SetString(text)
	}
	return err
}

// typeName names a key's values in help and in the reference.
func (k *key) typeName() string {
	name := "string"
	switch reflect.Zero(k.typ).Interface().(type) {
	case bool:
		return "bool"
	case int:
		return map[bool]string{true: "port", false: "number"}[k.kind == "port"]
	case time.Duration:
		return "duration"
	case fs.FileMode:
		return "mode"
	case map[string]Policy:
		return "map"
	case netip.Addr, []netip.Addr:
		name = "IP"
	case []netip.Prefix:
		name = "CIDR"
	}
	if k.kind == "path" {
		name = "path"
	}
	if k.isList() {
		name += "s"
	}
	return name
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "t", "yes", "y", "on", "1":
		return true, nil
	case "false", "f", "no", "n", "off", "0":
		return false, nil
	}
	return false, fmt.Errorf("%s is neither true nor false", quote(text))
}

func parseCount(text string, isPort bool) (int, error) {
	n, err := strconv.Atoi(text)
	switch {
	case isPort && (err != nil || n < 1 || n > 65535):
		return 0, fmt.Errorf("%s is not a port from 1 to 65535", quote(text))
	case err != nil || n < 0:
		return 0, fmt.Errorf("%s is not a whole number of 0 or more", quote(text))
	}
	return n, nil
}

func parseDuration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	if days, ok := strings.CutSuffix(text, "d"); ok {
		if n, errDays := strconv.ParseUint(days, 10, 16); errDays == nil {
			d, err = time.Duration(n)*24*time.Hour, nil
		}
	}
	if err != nil || d <= 0 {
		return 0, fmt.Errorf("%s is not a positive duration with a unit, such as 100ms, 5m, 12h or 90d", quote(text))
	}
	return d, nil
}

func parseFileMode(text string) (fs.FileMode, error) {
	mode, err := strconv.ParseUint(strings.TrimPrefix(text, "0o"), 8, 32)
	if err != nil || mode > 0o777 {
		return 0, fmt.Errorf("%s is not an octal file mode such as 0600 or 0644", quote(text))
	}
	return fs.FileMode(mode), nil
}

func parseAddr(text string) (netip.Addr, error) {
	bare := text
	if len(text) > 2 && text[0] == '[' && text[len(text)-1] == ']' {
		bare = text[1 : len(text)-1]
	}
	addr, err := netip.ParseAddr(bare)
	if err != nil || addr.Zone() != "" {
		return netip.Addr{}, fmt.Errorf("%s is not an IP address such as 192.0.2.10 or 2001:db8::10", quote(text))
	}
	return addr.Unmap(), nil
}

func parsePrefix(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil || prefix.Addr().Is4In6() {
		return netip.Prefix{}, fmt.Errorf("%s is not a network such as 10.42.0.0/16 or 2001:db8::/56", quote(text))
	}
	return prefix.Masked(), nil
}

func checkOneOf(text string, allowed []string) error {
	if slices.Contains(allowed, text) {
		return nil
	}
	return fmt.Errorf("%s is not one of %s", quote(text), strings.Join(allowed, ", "))
}
