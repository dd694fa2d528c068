# shellcheck shell=bash
# Each identity NAME is NAME.key and NAME.crt, and both together are NAME.pem.

# new_key NAME: of the kind in $KEY, such as rsa:2048 or P-384.
new_key() {
  case ${KEY:=P-256} in
    rsa:*) openssl genrsa -out "$1.key" "${KEY#rsa:}" ;;
    P-*) openssl genpkey -algorithm EC -pkeyopt "ec_paramgen_curve:$KEY" -out "$1.key" ;;
    *) openssl genpkey -algorithm "$KEY" -out "$1.key" ;;
  esac
}

# authority NAME [PARENT]
authority() {
  : >"$1.index"
  printf '%s\n' '[ca]' 'default_ca=own' '[own]' "database=$1.index" "certificate=$1.crt" "private_key=$1.key" \
    'new_certs_dir=.' 'rand_serial=yes' 'unique_subject=no' 'default_md=sha256' 'policy=any' \
    '[any]' 'commonName=supplied' >"$1.cnf"
  if [ $# = 2 ]; then
    issue "$1" "$2" '' basicConstraints=critical,CA:TRUE
  else
    new_key "$1"
    openssl req -x509 -key "$1.key" -subj "/CN=$1" -out "$1.crt"
  fi
}

# issue NAME CA HOST [EXTENSION...]: valid until $UNTIL, in the words of date(1).
issue() {
  new_key "$1"
  openssl req -new -key "$1.key" -subj "/CN=$1" -out "$1.csr"
  printf '%s\n' "${3:+subjectAltName=DNS:$3}" "${@:4}" >"$1.ext"
  openssl ca -batch -notext -config "$2.cnf" -in "$1.csr" -extfile "$1.ext" -out "$1.crt" \
    -startdate 200101000000Z -enddate "$(date -u -d "${UNTIL:-1 week}" +%y%m%d%H%M%SZ)"
  cat "$1.crt" "$1.key" >"$1.pem"
}

# revoke NAME CA: also writes CA.crl.
revoke() {
  openssl ca -config "$2.cnf" -revoke "$1.crt"
  openssl ca -config "$2.cnf" -gencrl -crldays 1 -out "$2.crl"
}

# fetch PORT [OPTION...]: fails only if openssl did not run or did not end.
fetch() {
  printf 'GET /index.html HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n' |
    timeout 20 openssl s_client -connect "127.0.0.1:$1" -ign_eof -CAfile ca.crt "${@:2}" || test $? = 1
}
