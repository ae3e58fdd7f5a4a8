package support

import (
	"encoding/json"
	"strings"
	"testing"
)

func TestSecretsAreKnownByTheirShape(t *testing.T) {
	for _, line := range []string{
		"-----BEGIN EC PRIVATE KEY-----\nMHcPLANTED\nPLANTED==\n-----END EC PRIVATE KEY-----\nkept",
		`key="-----BEGIN PRIVATE KEY-----\nMHcPLANTED\nPLANTED==\n-----END PRIVATE KEY-----" kept`,
		"MHcPLANTED\nPLANTED==\n-----END RSA PRIVATE KEY-----\nkept",
		"data LS0tLS1CRUdJTiBPLANTED== kept",
		"got eyJhbGciOi.eyJPLANTED.PLANTED-_ kept",
		"K10" + strings.Repeat("ab", 32) + "::node:PLANTED kept",
		"Authorization: Bearer xxPLANTED kept",
		"Authorization: Basic xPLANTED== kept",
		"Env:[]EnvVar{EnvVar{Name:DSN,Value:a, PLANTED,ValueFrom:nil,},} kept",
		"proxy http://user:PLANTED@PLANTED@kept:3128",
		"https://kept/a?X-Amz-Signature=PLANTED",
		"--token=PLANTED kept", "AWS_SECRET_ACCESS_KEY=PLANTED kept", "password: 'a PLANTED' kept",
		`{"identitytoken": "a \" PLANTED", "b": "kept"}`, `msg="FLAG: --client-secret=\"a PLANTED\" kept"`,
	} {
		if got := newRedactor().redact(line); strings.Contains(got, "PLANTED") || !strings.Contains(got, "kept") {
			t.Errorf("%q became %q", line, got)
		}
	}
	const harmless = `token-file=/etc/postern/token secrets-encryption: true node=shop-1 "key": "token" https://192.0.2.1:6443/a@b`
	if got := newRedactor().redact(harmless); got != harmless {
		t.Errorf("got %s", got)
	}
}

func TestSecretsInFilesAreHiddenWhereverTheyAppear(t *testing.T) {
	for file, secret := range map[string]string{
		"token: one two # a comment\r\n":                      "one two",
		"token: >-\n  folded-secret\n":                        "folded-secret",
		"a: &t anchored\nagent-token: *t\n":                   "anchored",
		"broken: [\netcd-s3-secret-key: \"quoted/+\"\n":       "quoted%2F%2B",
		"configs: {r: {auth: {password: flow1, user: u}}}":    "flow1",
		"auth: dXNlcjpkZWNvZGVk":                              "decoded",
		"HTTPS_PROXY=http://u:p%40ssword@proxy\n":             "p@ssword",
		"kube-apiserver-arg:\n- oidc-client-secret=in-an-arg": "in-an-arg",
		"token: K10" + strings.Repeat("0", 64) + "::a:inner":  "inner",
		"token: in-base64":                                    "aW4tYmFzZTY0",
	} {
		r := newRedactor()
		r.addFile([]byte(file))
		if got := r.redact("saw " + secret + " here"); got != "saw ******** here" {
			t.Errorf("after %q: %s", file, got)
		}
	}
}

func FuzzAKnownSecretNeverStays(f *testing.F) {
	f.Add(`pa"ss\<word`, `token="`, "\n-----END PRIVATE KEY")
	f.Fuzz(func(t *testing.T, secret, before, after string) {
		secret = "s3cr" + secret + "3t"
		quoted, _ := json.Marshal(secret)
		r := newRedactor()
		r.addFile([]byte(before + after))
		r.add(secret)
		if got := r.redact(before + secret + after + string(quoted)); !strings.Contains(secret, "*") && strings.Contains(got, secret) {
			t.Errorf("got %q", got)
		}
	})
}
