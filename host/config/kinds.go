package config

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/robfig/cron/v3"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/validation"
)

// checks holds, for each kind tag of a string, what validates it and returns its
// normal form. The checks of values that may hold a secret never repeat them.
var checks = map[string]func(string) (string, error){
	"path":       absolutePath,
	"kubeconfig": pathOr(InCluster),
	"output":     pathOr("-"),
	"server":     normalServer,
	"dns":        normalDNSName,
	"san":        normalSAN,
	"listen":     normalListen,
	"registry":   normalRegistry,
	"ports":      unchanged(checkPortRange),
	"label":      unchanged(checkLabel),
	"taint":      unchanged(checkTaint),
	"selector":   unchanged(checkSelector),
	"account":    unchanged(checkAccount),
	"word":       unchanged(checkWord),
	"arg":        unchanged(checkArg),
	"etcd":       unchanged(checkEtcdURL),
	"proxy":      unchanged(checkProxyURL),
	"cron":       unchanged(checkCron),
	"filename":   unchanged(checkFileName),
}

func unchanged(check func(string) error) func(string) (string, error) {
	return func(text string) (string, error) { return text, check(text) }
}

func pathOr(word string) func(string) (string, error) {
	return func(text string) (string, error) {
		if text == word {
			return text, nil
		}
		return absolutePath(text)
	}
}

func absolutePath(text string) (string, error) { return filepath.Abs(expandHome(text)) }

// expandHome does what a shell does not do in a file or after --flag=.
func expandHome(path string) string {
	if path == "~" || strings.HasPrefix(path, "~/") {
		if home, err := os.UserHomeDir(); err == nil {
			return home + path[1:]
		}
	}
	return path
}

// normalRegistry returns what can stand before an image's name and a slash.
func normalRegistry(text string) (string, error) {
	text = strings.TrimRight(text, "/")
	if u, err := url.Parse("//" + text); err != nil || u.Hostname() == "" || u.Host+u.Path != text || strings.Contains(text, "//") {
		return "", errors.New("not a registry such as registry.example.com:5000; it takes no scheme and no login")
	}
	return text, checkWord(text)
}

// normalServer returns https://HOST:PORT. A bare host gets the API port, and a
// URL without a port means 443, as it does everywhere else.
func normalServer(text string) (string, error) {
	port := "443"
	if !strings.Contains(text, "://") {
		if addr, err := parseAddr(text); err == nil && addr.Is6() {
			text = "[" + addr.String() + "]"
		}
		text, port = "https://"+text, "6443"
	}
	u, err := url.Parse(text)
	switch {
	case err != nil || u.Hostname() == "":
		return "", errors.New("not a URL such as https://192.0.2.10:6443")
	case u.Scheme != "https":
		return "", errors.New("the URL must start with https://")
	case u.User != nil:
		return "", errors.New("the URL must hold no user or password; set token instead")
	case strings.Trim(u.Path, "/") != "" || u.RawQuery != "" || u.Fragment != "":
		return "", errors.New("the URL must end after its port, as in https://192.0.2.10:6443")
	}
	if _, err := parseAddr(u.Hostname()); err != nil && strings.ContainsAny(u.Hostname(), ":,;") {
		return "", errors.New("takes one URL, with an IPv6 address in brackets; an agent learns of the other servers itself")
	}
	if u.Port() != "" {
		port = u.Port()
	}
	_, err = parseCount(port, true)
	return "https://" + net.JoinHostPort(strings.ToLower(u.Hostname()), port), err
}

func normalDNSName(text string) (string, error) {
	name := strings.TrimSuffix(strings.ToLower(text), ".")
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return "", fmt.Errorf("%s is not a DNS name: use at most 253 letters, digits, dashes and dots", quote(text))
	}
	return name, nil
}

func normalSAN(text string) (string, error) {
	if addr, err := parseAddr(text); err == nil {
		return addr.String(), nil
	}
	rest, wildcard := strings.CutPrefix(text, "*.")
	name, err := normalDNSName(rest)
	if err != nil {
		return "", fmt.Errorf("%s is neither a DNS name nor an IP address; leave out any scheme or port", quote(text))
	}
	if wildcard {
		name = "*." + name
	}
	return name, nil
}

func normalListen(text string) (string, error) {
	host, port, err := net.SplitHostPort(text)
	if err != nil || checkWord(host) != nil {
		return "", fmt.Errorf("%s is not HOST:PORT, such as 127.0.0.1:9090, or :9090 for every address", quote(text))
	}
	if port != "0" {
		_, err = parseCount(port, true)
	}
	return text, err
}

func checkPortRange(text string) error {
	if ports, err := utilnet.ParsePortRange(text); err != nil || ports.Base == 0 {
		return fmt.Errorf("%s is not a range of ports such as 30000-32767", quote(text))
	}
	return nil
}

func checkLabel(text string) error {
	name, val, _ := strings.Cut(text, "=")
	if len(validation.IsQualifiedName(name))+len(validation.IsValidLabelValue(val)) > 0 {
		return fmt.Errorf("%s is not [prefix/]key=value, with key and value of at most 63 letters, digits, dashes, dots and underscores", quote(text))
	}
	return nil
}

func checkTaint(text string) error {
	label, effect, _ := strings.Cut(text, ":")
	if !slices.Contains([]string{"NoSchedule", "PreferNoSchedule", "NoExecute"}, effect) {
		return fmt.Errorf("%s must end in :NoSchedule, :PreferNoSchedule or :NoExecute", quote(text))
	}
	return checkLabel(label)
}

func checkWord(text string) error {
	if strings.ContainsFunc(text, unicode.IsSpace) || strings.ContainsAny(text, `"'\`) {
		return fmt.Errorf("%s must hold no blank, quote or backslash", quote(text))
	}
	return nil
}

var argName = regexp.MustCompile(`^-{0,2}[A-Za-z0-9][\w.-]*\+?(=|$)`)

func checkArg(text string) error {
	if !argName.MatchString(text) {
		return errors.New("each value must be name=value, with no blank before the =, such as max-pods=200")
	}
	return nil
}

func checkEtcdURL(text string) error {
	if u, err := url.Parse(text); err != nil || u.Host == "" || u.Scheme != "https" && u.Scheme != "http" {
		return errors.New("expected etcd URLs such as https://192.0.2.20:2379; Postern has no SQL or NATS datastore")
	}
	return nil
}

func checkProxyURL(text string) error {
	if u, err := url.Parse(text); text != "none" && (err != nil || u.Host == "" || !slices.Contains([]string{"http", "https", "socks5"}, u.Scheme)) {
		return errors.New("not a URL such as http://proxy.example.com:3128, nor none")
	}
	return nil
}

func checkCron(text string) error {
	// The parser panics on a time zone that nothing follows.
	if !strings.HasPrefix(text, "@") && !strings.Contains(text, " ") {
		return fmt.Errorf(`%s is not a cron expression such as "0 */12 * * *"`, quote(text))
	}
	schedule, err := cron.ParseStandard(text)
	if err != nil {
		return fmt.Errorf(`%s is not a cron expression such as "0 */12 * * *": %w`, quote(text), err)
	}
	if schedule.Next(time.Now()).IsZero() {
		return fmt.Errorf("%s names a day that never comes; to take no snapshots, set etcd-disable-snapshots", quote(text))
	}
	return nil
}

func checkFileName(text string) error {
	if text == "" || text[0] == '.' || len(text) > 128 || strings.ContainsAny(text, `/\`) || strings.ContainsFunc(text, unicode.IsControl) {
		return fmt.Errorf("%s is not a plain file name of at most 128 bytes, with no slash and no leading dot", quote(text))
	}
	return nil
}
