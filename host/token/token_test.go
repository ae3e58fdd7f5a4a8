package token

import (
	"fmt"
	"strings"
	"testing"
)

func TestParse(t *testing.T) {
	hash := HashCA([]byte("ca"))
	for text, want := range map[string]Token{
		"secret":                              {Password: "secret"},
		" 0123\r\n":                           {Password: "0123"},
		"K10plain":                            {Password: "K10plain"},
		"a::b:c":                              {Password: "a::b:c"},
		"K10" + hash + "::server:p:q::r":      {hash, "server", "p:q::r"},
		"K10" + strings.ToUpper(hash) + "::p": {hash, "", "p"},
	} {
		if got, err := Parse(text); err != nil || got != want {
			t.Errorf("Parse(%q) = %q, %v; want %q", text, got.Text(), err, want.Text())
		}
	}
}

func TestParseNamesTheCauseAndHidesTheToken(t *testing.T) {
	for text, cause := range map[string]string{
		" \n":                                "empty",
		"hunter2\nhunter2":                   "one line",
		"K10abc::node:hunter2":               "64 hex digits",
		"K10" + HashCA(nil) + "::hunter2:":   "ends before its password",
		strings.Repeat("hunter2", MaxLength): "longer than",
	} {
		_, err := Parse(text)
		if err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("Parse(%.30q) = %v; want an error about %q without the token", text, err, cause)
		}
	}
}

func TestPrintingHidesThePassword(t *testing.T) {
	token := Full(nil, AgentUser, "hunter2")
	if text := fmt.Sprintf("%v %s %+v", token, token, token); strings.Contains(text, "hunter2") {
		t.Errorf("printed as %s", text)
	}
}

func TestEqual(t *testing.T) {
	if !Equal("a", "a") || Equal("a", "b") || Equal("", "") {
		t.Error("want equal passwords to match, and different or empty ones not to")
	}
}

func FuzzParse(f *testing.F) {
	f.Add("secret")
	f.Add(Full(nil, ServerUser, "a:b").Text())
	f.Add("K10::")
	f.Fuzz(func(t *testing.T, text string) {
		token, err := Parse(text)
		if err != nil || len(token.Text()) > MaxLength {
			return
		}
		if again, err := Parse(token.Text()); err != nil || again != token || token.Password == "" {
			t.Errorf("%q reads as %q, which reads as %q, %v", text, token.Text(), again.Text(), err)
		}
	})
}
